"""Multimodal models, which have vision or audio encoders beside their language model.

Only the language model is loaded and run. But weights and adapters keep the names that the
multimodal class gives them, so that this class can load them.
"""

from collections.abc import Iterator
from typing import Any

from accelerate import init_empty_weights
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
)

from lit_sft.models.families import family_of


def is_multimodal(config: Any) -> bool:
    if config.get_text_config() is config:
        return False
    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return False
    # `architectures` may still name the plain language model's class.
    multimodal = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    causal = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), multimodal)
    return causal is multimodal or config.architectures != [causal.__name__]


def decoder_of(model: Any) -> Any:
    """The language model without its head."""
    return model.get_decoder().base_model if is_multimodal(model.config) else model.base_model


def drop_encoders(model: Any) -> list[str]:
    """Remove the modules and weights outside the language model. Returns their names."""
    if not is_multimodal(model.config):
        return []
    parts = (decoder_of(model), model.get_input_embeddings(), model.get_output_embeddings())
    kept = {parameter for part in parts for parameter in part.parameters()}
    encoders = list(_parts_outside(kept, model, prefix=""))
    for name in encoders:
        parent, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(parent), attribute, None)
    return encoders


def _parts_outside(kept: set[nn.Parameter], module: nn.Module, prefix: str) -> Iterator[str]:
    """The outermost parts that have weights, but none of `kept`."""
    for name, parameter in module.named_parameters(recurse=False):
        if parameter not in kept:
            yield prefix + name
    for name, child in module.named_children():
        parameters = set(child.parameters())
        if parameters and not parameters & kept:
            yield prefix + name
        elif not parameters <= kept:
            yield from _parts_outside(kept, child, f"{prefix}{name}.")


def language_model(model: Any) -> Any:
    """A multimodal model's decoder and head as a plain causal LM, if that computes the same.

    An unknown multimodal class may change its language model's output, so it is run as it is.
    """
    config, text = model.config, model.config.get_text_config()
    is_known = family_of(config) or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    if not (is_multimodal(config) and is_known and type(text) in MODEL_FOR_CAUSAL_LM_MAPPING):
        return model
    if hasattr(model.get_decoder(), "generate"):  # it is a causal LM already
        return model.get_decoder()
    with init_empty_weights(include_buffers=False):
        plain = AutoModelForCausalLM.from_config(text, trust_remote_code=False)
    setattr(plain, plain.base_model_prefix, decoder_of(model))
    plain.set_output_embeddings(model.get_output_embeddings())
    plain.config = text
    return plain


def multimodal_name(name: str, decoder: str) -> str:
    """Convert a plain causal LM's name for a multimodal model whose decoder is at `decoder`."""
    if name.startswith("model.") and not name.startswith(f"{decoder}."):
        return f"{decoder}.{name.removeprefix('model.')}"
    return name


def decoder_name(model: Any) -> str:
    decoder = decoder_of(model)
    return next(name for name, module in model.named_modules() if module is decoder)


def embedding_and_head(model: Any) -> dict[str, Any]:
    """The embedding and then the head, by their full names."""
    names = {module: name for name, module in model.named_modules()}
    return {names[m]: m for m in (model.get_input_embeddings(), model.get_output_embeddings())}

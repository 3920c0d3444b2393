"""A model's config and tokenizer, from a folder or the hub. The model's own code never runs.

A hub model at a revision other than the default is written as `name@revision`, and a model on
ModelScope as `modelscope://OWNER/NAME`.
"""

import re
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import (
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    StrictDataclassError,
)
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer

import lit_sft.models.baichuan2  # noqa: F401  (registers it)
from lit_sft import hub, modelscope
from lit_sft.errors import UserError, first_line, require
from lit_sft.models.pretrained.multimodal import is_multimodal
from lit_sft.models.pretrained.schemes import scheme_of
from lit_sft.parsing import read_json

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "vocab.json",
    "merges.txt",
)
_TOKENIZER_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TOKENIZER_FILES = (*_VOCABULARY_FILES, *_TOKENIZER_CONFIGS, "chat_template.jinja")
# Where a multimodal model's processor keeps a chat template, which its tokenizer does not read
PROCESSOR_TEMPLATE_FILES = ("chat_template.json", "processor_config.json")
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
# Texts that a tokenizer must keep intact. They have no line break, which some turn into a space.
_PROBES = ("The rain stops 12 Trains at noon.", "大雨使列车停运。")


def is_folder(name_or_path: str) -> bool:
    return Path(name_or_path).expanduser().is_dir()


def at_revision(name_or_path: str, revision: str | None) -> str:
    has_revision = revision and not is_folder(name_or_path)
    return f"{name_or_path}@{revision}" if has_revision else name_or_path


def split_revision(name_or_path: str) -> tuple[str, str | None]:
    if is_folder(name_or_path):
        return name_or_path, None
    name, _, revision = name_or_path.partition("@")
    return name, revision or None


def folder(name_or_path: str, *names: str, config: str = "config.json") -> Path:
    """The model's folder. For a hub model, downloads `config` and any of `names` that exist."""
    name, revision = split_revision(name_or_path)
    path = Path(name).expanduser()
    if is_folder(name_or_path):
        return path
    if name.startswith(modelscope.PREFIX):
        name = name.removeprefix(modelscope.PREFIX).removeprefix("models/")
        require(
            _HUB_NAME.fullmatch(name) and "/" in name,
            f"{name_or_path} is not the address of a model. Write {modelscope.PREFIX}OWNER/NAME.",
        )
        return modelscope.repository(name, "model", revision).fetch([config, *names])
    meant_as_path = len(path.parts) > 1 and Path(path.parts[0]).is_dir()
    require(
        _HUB_NAME.fullmatch(name) and not meant_as_path and not path.exists(),
        f"{name_or_path} is not a folder. Give a model's folder, or a hub name such as "
        "baichuan-inc/Baichuan2-13B-Chat.",
    )
    with hub.connection(name, "model", revision) as server:
        if server.lists_files:
            return Path(snapshot_download(name, revision=revision, allow_patterns=[config, *names]))
        for file in names:
            try:
                hf_hub_download(name, file, revision=revision)
            except (LocalEntryNotFoundError, RemoteEntryNotFoundError) as error:
                if not hub.is_refusal(error):
                    raise
        return Path(hf_hub_download(name, config, revision=revision)).parent


@cache
def small_files(name_or_path: str) -> Path:
    """The model's folder, with everything downloaded except the weights."""
    indexes = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
    templates = (*PROCESSOR_TEMPLATE_FILES, _TOOL_TEMPLATE)
    return folder(name_or_path, "generation_config.json", *indexes, *TOKENIZER_FILES, *templates)


def load_config(name_or_path: str) -> Any:
    path = small_files(name_or_path)
    if not (path / "config.json").exists():
        fix = "Check the path"
        if (path / "adapter_config.json").exists():
            fix = "It is an adapter: give it as --model.adapter"
        elif any(path.glob("*.gguf")):
            fix = "GGUF is for llama.cpp: give the run, or a merged export"
        raise UserError(f"{name_or_path} has no config.json, so it is not a model. {fix}.")
    read_json(path / "config.json")  # so that a damaged file is not reported as an unknown model
    try:
        config = AutoConfig.from_pretrained(path, trust_remote_code=False)
    except (StrictDataclassError, KeyError) as error:  # KeyError: rotary scaling that lacks a key
        raise UserError(
            f"transformers refuses a value in the config.json of {name_or_path}: {error}\n"
            "Correct that value, in a copy of the model's folder if it comes from a hub."
        ) from error
    except (OSError, ValueError) as error:
        raise UserError(
            f"Could not read the config of {name_or_path}: {first_line(error)}\n"
            "lit_sft runs Baichuan2 and the causal LMs that transformers ships, and never a "
            "model's own code. Choose one of those, or upgrade transformers."
        ) from error
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or is_multimodal(config)
    bidirectional = getattr(config.get_text_config(), "use_bidirectional_attention", None)
    require(
        is_causal and not config.is_encoder_decoder and bidirectional not in (True, "all"),
        f"{name_or_path} is a {config.model_type} model, not a causal LM. Choose a decoder.",
    )
    scheme_of(config, name_or_path)  # refuses a quantisation that lit_sft cannot read
    return config


def load_tokenizer(name_or_path: str) -> Any:
    config, path = load_config(name_or_path), small_files(name_or_path)
    fix = "Copy the tokenizer files of the original model into its folder."
    require(
        any(path.glob("tokenizer.*")) or any(path.glob("vocab.*")) or any(path.glob("*.model")),
        f"{name_or_path} has no tokenizer. {fix}",
    )
    try:
        tokenizer = AutoTokenizer.from_pretrained(path, config=config, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise UserError(f"Could not load {name_or_path}'s tokenizer: {error}\n{fix}") from error
    _check_round_trip(name_or_path, tokenizer)
    tokenizer.chat_template = tokenizer.chat_template or processor_template(name_or_path)
    return tokenizer


def processor_template(name_or_path: str) -> str | None:
    """The processor's chat template, if the tokenizer's own files have none."""
    path = small_files(name_or_path)

    def template_in(name: str) -> str | None:
        return read_json(path / name).get("chat_template") if (path / name).exists() else None

    found = next(filter(None, map(template_in, PROCESSOR_TEMPLATE_FILES)), None)
    if not found or (path / "chat_template.jinja").exists() or template_in("tokenizer_config.json"):
        return None
    return found


def _check_round_trip(name_or_path: str, tokenizer: Any) -> None:
    """A tokenizer class that does not suit its files loads without an error, and drops text."""
    fix = (
        f"It was loaded as {type(tokenizer).__name__}. In a copy of the model's folder, set "
        'tokenizer_class in tokenizer_config.json to "PreTrainedTokenizerFast", which takes '
        "tokenizer.json as it is. If that does not help, choose another model."
    )
    for text in _PROBES:
        problem = f"The tokenizer of {name_or_path} loses text: {text!r}"
        try:
            ids = tokenizer.encode(text, add_special_tokens=False)
        except Exception as error:  # the tokenizers library raises plain Exceptions
            raise UserError(f"{problem} cannot be encoded ({first_line(error)}). {fix}") from error
        if not text.isascii() and tokenizer.unk_token_id in ids:
            continue  # a vocabulary need not cover Chinese
        decoded = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        require(decoded.strip() == text, f"{problem} comes back as {decoded!r}. {fix}")


def stop_tokens(name_or_path: str, eos_id: int) -> list[int]:
    """The token that ends an answer in training, then the model's other stop tokens."""
    return list(dict.fromkeys([eos_id, *own_stop_tokens(name_or_path)]))


def own_stop_tokens(name_or_path: str) -> list[int]:
    """The stop tokens in the model's generation_config.json. If the model has no such file, they
    come from config.json, as they do in transformers."""
    path = small_files(name_or_path) / "generation_config.json"
    if not path.exists():
        path = path.with_name("config.json")
    config = read_json(path)
    listed = config.get("eos_token_id")
    if listed is None:  # a multimodal model may list them in the section of its language model
        listed = (config.get("text_config") or {}).get("eos_token_id")
    if listed is None:
        return []
    stop = listed if isinstance(listed, list) else [listed]
    require(
        all(isinstance(token, int) for token in stop),
        f"{path}: eos_token_id is {listed!r}. Make it a token's id, or a list of ids.",
    )
    return stop


def vocabulary_size(config: Any) -> int:
    """The number of rows in the model's embedding. Its tokenizer may have more tokens."""
    return config.get_text_config().vocab_size


def context_length(config: Any) -> int:
    """The most positions that the model was made for."""
    config = config.get_text_config()
    keys = ("max_position_embeddings", "model_max_length")
    return next((getattr(config, key) for key in keys if getattr(config, key, None)), 1 << 30)

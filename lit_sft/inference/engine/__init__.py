"""The engine behind validation, `test`, `predict`, `chat`, `Assistant` and the server."""

from lit_sft.inference.engine.base import Engine
from lit_sft.inference.engine.by_transformers import TransformersEngine
from lit_sft.inference.engine.continuous import ContinuousEngine
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.generation import Generation

__all__ = ["Engine", "engine_class"]


def engine_class(lm: CausalLM, settings: Generation) -> type[Engine]:
    """The engine for this model and number of beams. Other settings may differ per request."""
    return TransformersEngine if lm.why_unpacked or settings.num_beams > 1 else ContinuousEngine

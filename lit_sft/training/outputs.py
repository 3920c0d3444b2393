"""The part of the other processes in saving a full run."""

from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.trained import TunedWeights


def help_to_write_model(trained: TunedWeights, lm: CausalLM) -> None:
    """The other processes gather the trained tensors, in the order in which the first asks."""
    for name in lm.loader.shapes:
        trained.tensors.get(name)

"""How closely the written weights give the run's logits, and which dtype keeps what was learned.

Rounding a merged weight can undo a small update, while the logits still look right: they are then
the base model's. So the measure is the share of the *change* from the base model that remains.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lit_sft.export import weights
from lit_sft.models.build import build_tuned, initial_values
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.families import overflows_in_fp16
from lit_sft.storage.run.model import RunModel

LEAST_KEPT = 0.9
# As a share of the largest logit. Rounding stays far below this, and a wrong merge far above.
_MOST_DRIFT = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.25, "q8_0": 0.25}
# Other texts may give larger activations than the one that is tried.
_LARGEST_SAFE_IN_FP16 = torch.finfo(torch.float16).max / 2


@dataclass(frozen=True)
class Fidelity:
    dtype: str
    kept: float  # of the tuning's effect on the logits; 1 is all
    drift: float  # the largest change of a logit
    largest: float
    agreeing: int  # positions at which the likeliest token is the run's
    positions: int

    @property
    def is_same_model(self) -> bool:
        return self.drift <= _MOST_DRIFT[self.dtype] * self.largest

    @property
    def keeps_tuning(self) -> bool:
        """Far more than all of the effect is rounding noise, which has drowned it."""
        return abs(self.kept - 1) <= 1 - LEAST_KEPT

    def figures(self) -> dict[str, Any]:
        return {
            "tuning's effect kept": f"{self.kept:.0%}",
            "largest change of a logit": float(f"{self.drift:.3g}"),
            "largest logit": float(f"{self.largest:.3g}"),
            "same next token": f"{self.agreeing} of {self.positions}",
        }


class Reference:
    """The logits of one text before and after tuning, computed in fp32."""

    def __init__(self, tuned: RunModel, ids: list[int]) -> None:
        self._ids = ids
        self._largest_activation = 0.0
        lm = unloaded(tuned)
        self._config = lm.config
        for module in lm.modules():
            module.register_forward_hook(self._note_activation)
        self._tuned = weights.logits(lm, ids, tuned.weights.tensors)

        # The same model as it was before the first step, so with any new tokens and quantization
        lm = unloaded(tuned)
        lm.loader.prefer({})
        self._untuned = weights.logits(lm, ids, initial_values(lm, seed=0))

    def _note_activation(self, _module: Any, _inputs: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        if isinstance(output, Tensor) and output.is_floating_point() and output.numel():
            self._largest_activation = max(self._largest_activation, float(output.abs().max()))

    def dtypes(self) -> list[str]:
        """Those to try by default: the base model's, and then the more precise ones."""
        stored = str(self._config.dtype or "float32").removeprefix("torch.")
        by_precision = ["bfloat16", "float16", "float32"]
        dtypes = by_precision[by_precision.index(stored) :] if stored in by_precision else []
        if self.overflows_in_fp16:
            dtypes = [dtype for dtype in dtypes if dtype != "float16"]
        return dtypes or ["float32"]

    @property
    def overflows_in_fp16(self) -> bool:
        return overflows_in_fp16(self._config) or self._largest_activation > _LARGEST_SAFE_IN_FP16

    def compare(self, written: CausalLM, dtype: str) -> Fidelity:
        """`written` is not loaded yet."""
        got, expected = weights.logits(written, self._ids, {}), self._tuned
        return Fidelity(
            dtype,
            kept=share_kept(expected - self._untuned, got - self._untuned),
            drift=float((got - expected).abs().max()),
            largest=float(expected.abs().max()),
            agreeing=int((got.argmax(-1) == expected.argmax(-1)).sum()),
            positions=len(got),
        )


def share_kept(effect: Tensor, remaining: Tensor) -> float:
    """The projection of `remaining` onto `effect`. Both are changes of logits, a row a position."""
    # A shift of all of a position's logits changes no probability, so it does not count.
    effect = effect - effect.mean(-1, keepdim=True)
    size = effect.square().sum(dtype=torch.float64)
    return float((effect * remaining).sum(dtype=torch.float64) / size) if size else 1.0


def unloaded(tuned: RunModel) -> CausalLM:
    return build_tuned(tuned.base.source, tuned.weights, quantize=tuned.settings.quantization)

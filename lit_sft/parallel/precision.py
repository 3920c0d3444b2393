"""Lightning's precision plugins, without their casts: the model does its own."""

from contextlib import nullcontext
from typing import Any

import torch
from lightning.pytorch.plugins import DeepSpeedPrecision, MixedPrecision, Precision

INITIAL_LOSS_SCALE = 2.0**16
LOSS_SCALE_WINDOW = 1000  # steps without overflow after which the scale doubles
NAMES: dict[torch.dtype, Any] = {
    torch.float32: "32-true",
    torch.bfloat16: "bf16-mixed",
    torch.float16: "16-mixed",
}


class HalfWeights(MixedPrecision):
    def forward_context(self) -> Any:
        """Lightning would run all of `training_step` under autocast, the backward passes too."""
        return nullcontext()


class DeepSpeedWeights(DeepSpeedPrecision):
    def convert_input(self, data: Any) -> Any:
        """A batch holds integers only."""
        return data


def plugin(dtype: torch.dtype, device_type: str) -> Precision:
    if dtype == torch.float32:
        return Precision()
    scaler = None
    if dtype == torch.float16:
        scaler = torch.amp.GradScaler(
            device_type, INITIAL_LOSS_SCALE, growth_interval=LOSS_SCALE_WINDOW
        )
    return HalfWeights(NAMES[dtype], device_type, scaler)

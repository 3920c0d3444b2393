"""Model FLOPs utilisation (MFU): the arithmetic that a step needs, as a share of the peak."""

import re

import torch

from lit_sft.data.batches.loaders import Step
from lit_sft.memory.estimate import ModelShape
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.nn import moe

# Dense half-precision TFLOP/s from NVIDIA's data sheets. The first match counts. Lightning's own
# table lacks the A800 and the H200.
_PEAKS = {
    "B200": 2250,
    "H[128]00 NVL": 835,
    "H[18]00 PCIe": 756,
    "G?H[128]00": 989,
    "A[18]00": 312,
    "L40S": 362,
    "RTX 4090$": 165,
    "A10": 125,
    "L4": 121,
    "V100-PCIE": 112,
    "V100": 125,
    "T4": 65,
}


def peak_flops(lm: CausalLM, device: torch.device, devices: int) -> float | None:
    """Operations a second of all devices together, or None if MFU cannot be told."""
    is_counted = not lm.why_unpacked and not moe.find(lm)  # `step_flops` knows only these
    if device.type != "cuda" or lm.dtype == torch.float32 or not is_counted:
        return None
    card = torch.cuda.get_device_name(device)
    peaks = (peak for name, peak in _PEAKS.items() if re.search(rf"\b{name}\b", card))
    return next((devices * peak * 1e12 for peak in peaks), None)


def step_flops(shape: ModelShape, step: Step) -> int:
    """A shared token counts once, and nothing that is recomputed or padded counts at all."""
    # A frozen weight takes a multiplication and an addition forward, and again for the gradient
    # of its input. A trained one takes two more for its own gradient.
    forward_only = shape.forward_only_layers
    with_backward = shape.layers - forward_only
    layer = 4 * shape.layer + 2 * shape.trained_in_layers // max(1, with_backward)
    before_the_last_layer = (with_backward - 1) * layer + 2 * forward_only * shape.layer
    before_the_last_layer += 6 * shape.added
    # The last layer, like the head, is counted at the answers only.
    at_answers = layer + (6 if shape.trains_head else 4) * shape.embedding
    # Attention is two products forward and four backward.
    per_score = 12 * (shape.layers - 1) * shape.query_width
    return (
        before_the_last_layer * step.computed_tokens
        + at_answers * step.answer_tokens
        + per_score * step.attention_scores
    )

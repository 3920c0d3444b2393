"""Each row's cross-entropy in fp32, together with its gradient with respect to the logits.

Taking the gradient at once lets the caller free the logits, which are a step's largest tensor.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_sft.ops.compiling import Backend


def losses(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), targets, reduction="none")


def plain(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    logits = logits.detach().requires_grad_()
    with torch.enable_grad():
        loss = losses(logits, targets)
        (gradient,) = torch.autograd.grad(loss.sum(), logits)
    return loss.detach(), gradient


def fast(backend: Backend, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    return backend(_loss_and_gradient)(logits, targets)


def _loss_and_gradient(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
    of_targets = log_probabilities.gather(1, targets[:, None])
    # The gradient is the probabilities, less 1 at the target. expm1 keeps that exact near 0.
    gradient = log_probabilities.exp_().to(logits.dtype)
    gradient.scatter_(1, targets[:, None], of_targets.expm1().to(logits.dtype))
    return -of_targets.squeeze(1), gradient

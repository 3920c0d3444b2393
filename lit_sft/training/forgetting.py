"""How far a tuned model has moved from its base, on the answers of `data.forgetting`.

The base's weights take the place of the tuned ones for a while, so there is never a second model in
memory. Its log-probabilities over the entire vocabulary wait in host memory meanwhile, which is why
the sequences go in groups.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_sft.console import log
from lit_sft.data.sample import Sample
from lit_sft.data.tokenize.cache import Samples
from lit_sft.inference.engine.sampling import non_finite_output_error
from lit_sft.metrics.names import FORGETTING_KL, FORGETTING_LOSS
from lit_sft.metrics.scoring import Scores
from lit_sft.models.pretrained.source import vocabulary_size
from lit_sft.ops import cpu_matmul
from lit_sft.parallel import collectives
from lit_sft.training.learner import Learner

_LOGPROBS_AT_ONCE = 250_000_000  # for each process: 1 GB in fp32


@torch.inference_mode(False)  # what the ops cache here is used in training too
@torch.no_grad()
def measure(learner: Learner, samples: Samples) -> Scores:
    """KL(base ‖ tuned) and the rise in cross-entropy, in nats for each answer token.

    It is a collective. Processes that shard one model must call it equally often, so each of them
    computes all the sequences. Under DDP, the processes divide the sequences among themselves.
    """
    log.info(f"Measuring forgetting on {len(samples):,} records")
    parallelism, lm = learner.parallelism, learner.lm
    shard = parallelism.eval_shard
    rank, ranks = (shard.rank, shard.ranks) if parallelism.generates_alone else (0, 1)
    sums = torch.zeros(3, dtype=torch.float64)  # of the KL, the loss's rise, and the tokens
    with learner.evaluating(), cpu_matmul.at_full_speed(parallelism.device, lm.dtype):
        for group in _groups(samples, ranks * _LOGPROBS_AT_ONCE // vocabulary_size(lm.config)):
            own = group[rank::ranks]
            with learner.as_base():
                of_base = [logprobs.cpu() for logprobs, _ in _logprobs(learner, own)]
            for base, (tuned, targets) in zip(of_base, _logprobs(learner, own), strict=True):
                sums += _sums(base.to(tuned.device), tuned, targets)
            del of_base  # before the next group's are computed
    by_rank = collectives.all_gather(parallelism.strategy, sums)
    kl, rise, tokens = torch.stack(by_rank).sum(0)
    if not (kl + rise).isfinite():
        raise non_finite_output_error(parallelism.device)
    return {FORGETTING_KL: max(0.0, float(kl / tokens)), FORGETTING_LOSS: float(rise / tokens)}


def _groups(samples: Samples, most_tokens: int) -> Iterator[list[Sample]]:
    """The sequences that have an answer, in groups of at most so many answer tokens, or of one."""
    group: list[Sample] = []
    tokens = 0
    for sequence in (each for index in range(len(samples)) for each in samples.sequences(index)):
        own = sequence.answer_tokens
        if group and tokens + own > most_tokens:
            yield group
            group, tokens = [], 0
        group += [sequence] if own else []
        tokens += own
    yield group


def _logprobs(learner: Learner, sequences: list[Sample]) -> Iterator[tuple[Tensor, Tensor]]:
    """For a few answer tokens at a time: [tokens, vocabulary], and the tokens' own ids."""
    for sequence in sequences:
        answers = learner.lm.answers(learner.lm.pack([sequence]).to(learner.parallelism.device))
        for logits, targets in answers.in_chunks():
            yield logits.log_softmax(-1), targets


def _sums(base: Tensor, tuned: Tensor, targets: Tensor) -> Tensor:
    kl = F.kl_div(tuned, base, reduction="sum", log_target=True)
    rise = F.nll_loss(tuned, targets, reduction="sum") - F.nll_loss(base, targets, reduction="sum")
    return torch.tensor([float(kl), float(rise), len(targets)], dtype=torch.float64)

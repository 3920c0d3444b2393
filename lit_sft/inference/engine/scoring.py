"""Scoring tokens under the model's own distribution, before any penalty, sampling or constraint."""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from lit_sft.inference.request import Request, ScoredToken
from lit_sft.models.nn.answers import Answers


def score(logits: Tensor, tokens: Tensor, top: int) -> list[ScoredToken]:
    """The log-probability of each row's token, and of the `top` likeliest tokens of that row."""
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    own = logprobs.gather(1, tokens[:, None]).squeeze(1)
    columns = (x.tolist() for x in (tokens, own, *logprobs.topk(top)))
    return [
        ScoredToken(token, logprob, list(zip(top_tokens, top_logprobs, strict=True)))
        for token, logprob, top_logprobs, top_tokens in zip(*columns, strict=True)
    ]


def most_alternatives(requests: Sequence[Request]) -> int | None:
    """The largest `top_logprobs` among the requests, or None if none wants log-probabilities."""
    return max((r.top_logprobs for r in requests if r.top_logprobs is not None), default=None)


def score_given_tokens(answers: Answers, requests: Sequence[Request]) -> None:
    """Append the scores of a pass's labelled tokens to the requests that they belong to."""
    top = most_alternatives(requests)
    scored: list[ScoredToken] = []
    if top is None:
        losses = answers.cross_entropy().cpu()
    else:
        for logits, targets in answers.in_chunks():
            scored += score(logits, targets, top)
        losses = -torch.tensor([each.logprob for each in scored])
    rest = iter(scored)
    for request, own in zip(requests, losses.split(answers.lengths), strict=False):
        own_scored = list(islice(rest, len(own)))
        if request.is_scored:  # a requeued request has its scores already
            continue
        request.losses = torch.cat([request.losses, own])
        if request.top_logprobs is not None:
            request.prompt_scores += [each.with_top(request.top_logprobs) for each in own_scored]

"""An engine on transformers' `generate`, for beam search and for models that cannot be packed."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from lit_sft.data.batches.packing import FILLER
from lit_sft.inference.engine.base import Engine
from lit_sft.inference.engine.scoring import score_given_tokens
from lit_sft.inference.request import Request
from lit_sft.models.generation import Generation

# A longer answer takes several rounds. Between them, requests with different limits can regroup.
_ROUND_TOKENS = 512


class TransformersEngine(Engine):
    """Each step generates a round for an entire batch, so no request is running between steps."""

    def _step(self) -> list[Request]:
        if not self.any_rank(bool(self.waiting)):
            return []
        batch = self.running = self._next_batch()
        with self._adapter_of(batch):
            # Score first, so that a finished request has its losses even if memory runs out.
            self._score([request for request in batch if not request.tokens])
            # A sharded rank with no requests runs a dummy, because the other ranks need its shard.
            rows = batch or [Request(FILLER, Generation(), stop=[0], max_tokens=1)]
            if rows[0].settings.num_beams > 1:
                self._beam_search(rows)
            else:
                self._sample(rows)
        self.running = []
        self.waiting.extend(request for request in batch if not request.finish_reason)
        return [request for request in batch if request.finish_reason]

    def _score(self, requests: list[Request]) -> None:
        samples = self.lm.pack([request.sample for request in requests])
        if self.any_rank(bool(len(samples.targets))):
            for request in requests:
                request.forget_unfinished_scores()
            score_given_tokens(self.lm.answers(samples.to(self.device)), requests)

    def _round_tokens(self, request: Request) -> int:
        """Beams cannot pause, and neither can a model whose positions depend on the length."""
        left = request.max_tokens - len(request.tokens)
        can_pause = request.settings.num_beams == 1 and self.lm.can_be_padded
        return min(left, _ROUND_TOKENS) if can_pause else left

    def _next_batch(self) -> list[Request]:
        batch = [self.waiting.popleft()] if self.waiting else []
        while self.waiting and self._can_batch([*batch, self.waiting[0]]):
            batch.append(self.waiting.popleft())
        return batch

    def _can_batch(self, batch: list[Request]) -> bool:
        first, last = batch[0], batch[-1]
        beams = first.settings.num_beams
        if not self.lm.can_be_padded or (first.adapter, first.stop) != (last.adapter, last.stop):
            return False
        # Beam search takes one set of settings and one seed for all of a batch.
        has_beams = max(beams, last.settings.num_beams) > 1
        if has_beams and (first.settings.do_sample or first.settings != last.settings):
            return False
        # With equal limits, padding cannot push any row past the model's context.
        new_tokens = self._round_tokens(first)
        if new_tokens != self._round_tokens(last):
            return False
        longest = max(len(request.sample.ids) + len(request.tokens) for request in batch)
        sequences = len(batch) * beams
        return (
            len(batch) <= self.capacity.rows
            and sequences * longest <= self.capacity.pass_tokens
            and sequences * (longest + new_tokens) <= self.capacity.cache_tokens
        )

    def _sample(self, requests: list[Request]) -> None:
        """Choose the tokens with our own sampler, and force `generate` to take them."""

        def choose(_ids: Tensor, scores: Tensor) -> Tensor:
            chosen = self._choose_tokens(scores, requests)
            tokens = [
                request.stop[0] if request.finish_reason else token
                for request, token in zip(requests, chosen, strict=True)
            ]
            indices = torch.tensor(tokens)[:, None].to(scores.device)
            return torch.full_like(scores, -torch.inf).scatter_(1, indices, 0)

        self._generate(requests, {}, logits_processor=LogitsProcessorList([choose]))

    def _beam_search(self, requests: list[Request]) -> None:
        options = requests[0].settings.for_transformers()
        if not options["do_sample"]:
            del options["top_k"]

        def all_finished(ids: Tensor, _scores: Any) -> Tensor:
            finished = all(request.finish_reason for request in requests)
            return torch.full((len(ids),), finished, device=ids.device)

        gpus = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(gpus):  # leaves the caller's random state unchanged
            torch.manual_seed(requests[0].seed)
            answers = self._generate(
                requests, options, stopping_criteria=StoppingCriteriaList([all_finished])
            )
        for request, answer in zip(requests, answers.tolist(), strict=True):
            for token in answer:
                request.add_token(token)

    def _generate(self, requests: list[Request], options: dict[str, Any], **hooks: Any) -> Tensor:
        prompts = [request.all_tokens for request in requests]
        longest = max(map(len, prompts))
        # Pad with the prompt's first token, because a repetition penalty also counts the padding.
        ids = torch.tensor([prompt[:1] * (longest - len(prompt)) + prompt for prompt in prompts])
        starts = torch.tensor([longest - len(prompt) for prompt in prompts])
        mask = (torch.arange(longest) >= starts[:, None]).long()
        self.lm.model.generation_config = GenerationConfig(
            **options | {"max_new_tokens": self._round_tokens(requests[0])},
            eos_token_id=list(requests[0].stop),
            pad_token_id=requests[0].stop[0],
            use_cache=True,
        )
        with self.lm.autocast(self.device):
            output = self.lm.model.generate(
                ids.to(self.device),
                attention_mask=mask.to(self.device),
                synced_gpus=self.in_lockstep,
                **hooks,
            )
        return output[:, longest:]

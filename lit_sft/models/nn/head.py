"""What a loss is computed from."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_sft.models.families import LogitTransform
from lit_sft.ops import cross_entropy
from lit_sft.ops.kernels import Kernels

CHUNK_LOGITS = 1 << 25  # 128 MB in fp32: 266 rows of Baichuan2's vocabulary
_LEAST_ROWS_ON_GPU = 1024  # with fewer, reading the weight takes longer than multiplying by it
_ALIGNMENT = 8  # a GPU's fast matrix kernels need each row to be a multiple of this long
_ROWS_NORMALIZED = 8192  # at a time
_LEAST_LENGTH = 1e-12  # as in F.normalize
ROWS = "token_adapter.trainable_tokens_delta"  # peft's name for them, after the module's
Cut = Callable[[Tensor], Tensor]


def uncut(tensor: Tensor) -> Tensor:
    return tensor


class TokenRows(nn.Module):
    """They replace the frozen rows of their tokens. Despite peft's name, they are no difference."""

    def __init__(self, ids: Sequence[int], frozen: Tensor) -> None:
        super().__init__()
        vocabulary, width = frozen.shape
        self.trainable_tokens_delta = nn.Parameter(torch.empty(len(ids), width, device="meta"))
        self.ids: Tensor = nn.Buffer(torch.tensor(ids), persistent=False)
        slots = torch.full((vocabulary,), -1).index_copy(0, self.ids, torch.arange(len(ids)))
        self.slots: Tensor = nn.Buffer(slots, persistent=False)  # each token's row here, or -1
        self.cut: Cut = uncut  # tensor parallelism uses some of the columns

    @property
    def weight(self) -> Tensor:
        return self.cut(self.trainable_tokens_delta)

    def attach(self, module: Any) -> None:
        """lit_sft's own head looks for them under this name. Other modules need a hook."""
        module.token_adapter = self
        if isinstance(module, nn.Embedding):
            module.register_forward_hook(self._embed)
        elif isinstance(module, nn.Linear):
            module.register_forward_hook(self._project)

    def _embed(self, embedding: nn.Module, arguments: tuple[Tensor], output: Tensor) -> Tensor:
        slots = self.slots[arguments[0]]
        own = F.embedding(slots.clamp(min=0), self.weight).to(output.dtype)
        if (scale := getattr(embedding, "embed_scale", None)) is not None:  # Gemma's
            own = own * torch.as_tensor(scale).to(output.dtype)
        return torch.where(slots[..., None] >= 0, own, output)

    def _project(self, head: Any, arguments: tuple[Tensor], logits: Tensor) -> Tensor:
        bias = None if head.bias is None else head.bias[self.ids]
        return logits.index_copy(-1, self.ids, F.linear(arguments[0], self.weight, bias))


class Head(nn.Module):
    """A linear head. It chunks inside one call, so a sharded one is gathered once.

    With `normalizes`, its rows are scaled to length 1, as Baichuan2's are. The loader has done
    that to a frozen weight, so here it is done only to what trains.
    """

    token_adapter: TokenRows | None  # the rows that train, if the rest is frozen

    def __init__(
        self,
        weight: nn.Parameter,
        kernels: Kernels,
        dtype: torch.dtype,
        normalizes: bool,
        transform: LogitTransform,
    ) -> None:
        super().__init__()
        self.weight = weight
        self.kernels = kernels
        self.dtype = dtype
        self.normalizes = normalizes
        self.transform = transform
        self.chunk_size = max(1, CHUNK_LOGITS // weight.size(0))  # on a CPU
        self.token_adapter = None

    @property
    def chunk_rows(self) -> int:
        return max(self.chunk_size, _LEAST_ROWS_ON_GPU) if self.kernels.on_gpu else self.chunk_size

    def forward(self, hidden: Tensor, targets: Tensor | None = None) -> Tensor:
        """Given targets, each one's cross-entropy. Otherwise the logits from before `transform`,
        since transformers' models apply their own."""
        trained = self._trained_rows()
        if targets is None:
            return self.project(hidden, trained)
        if torch.is_grad_enabled():
            return _Loss.apply(hidden, trained, targets, self)
        chunks = zip(hidden.split(self.chunk_rows), targets.split(self.chunk_rows), strict=True)
        return torch.cat(
            [cross_entropy.losses(self.transform(self.project(h, trained)), t) for h, t in chunks]
        )

    def _trained_rows(self) -> Tensor | None:
        """All rows, those of some tokens, or none. Their gradient passes back through this."""
        if self.token_adapter is not None:
            rows = self.token_adapter.weight
        elif self.weight.requires_grad:
            rows = self.weight
        else:
            return None
        if not self.normalizes:
            return rows.to(self.dtype)
        # In parts, since the backward pass of the division makes several copies in fp32.
        parts = rows.split(_ROWS_NORMALIZED)
        return torch.cat([(part / self.lengths(part)).to(self.dtype) for part in parts])

    # Tensor parallelism overrides these four.

    def lengths(self, rows: Tensor) -> Tensor:
        lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float32)
        return lengths.clamp(min=_LEAST_LENGTH)

    def features(self, hidden: Tensor) -> Tensor:
        """The part of the input that the weight has columns for."""
        return hidden.to(self.dtype)

    def project(self, hidden: Tensor, trained: Tensor | None) -> Tensor:
        features = self.features(hidden)
        if trained is None:
            return self._logits(features, self.weight)
        if self.token_adapter is None:
            return self._logits(features, trained)
        logits = self._logits(features, self.weight)
        return logits.index_copy(-1, self.token_adapter.ids, F.linear(features, trained))

    def project_back(self, gradient: Tensor, trained: Tensor | None) -> Tensor:
        """From the gradient of the logits to that of the input."""
        if trained is None:
            return self._logits_back(gradient, self.weight)
        if self.token_adapter is None:
            return self._logits_back(gradient, trained)
        ids = self.token_adapter.ids
        of_frozen = self._logits_back(gradient.index_fill(1, ids, 0), self.weight)
        return of_frozen + gradient[:, ids] @ trained

    # New tokens can leave the vocabulary at an odd size. A GPU then takes its last few rows apart.

    def _odd_rows(self, weight: Tensor) -> int:
        return len(weight) % _ALIGNMENT if self.kernels.on_gpu else 0

    def _logits(self, features: Tensor, weight: Tensor) -> Tensor:
        if not (odd := self._odd_rows(weight)):
            return F.linear(features, weight)
        return torch.cat([F.linear(features, weight[:-odd]), F.linear(features, weight[-odd:])], -1)

    def _logits_back(self, gradient: Tensor, weight: Tensor) -> Tensor:
        if not (odd := self._odd_rows(weight)):
            return gradient @ weight
        aligned = gradient[:, :-odd].contiguous() @ weight[:-odd]
        return aligned.addmm_(gradient[:, -odd:], weight[-odd:])


class Answers:
    """A model's output for one pack, with a row for each answer token.

    Attributes:
        targets: The id of each answer token.
        lengths: How many of the rows belong to each sequence, in order.
    """

    def __init__(
        self, targets: Tensor, lengths: list[int], output: Tensor, head: Head | None = None
    ) -> None:
        """`output` is the input of `head`. With no head, it is the logits already."""
        self.targets = targets
        self.lengths = lengths
        self._output = output
        self._head = head

    def cross_entropy(self) -> Tensor:
        """One value for each row. The head works in chunks, so the logits never exist at once."""
        if self._head is None:
            return cross_entropy.losses(self._output, self.targets)
        return self._head(self._output, self.targets)

    def logits(self) -> Tensor:
        """[rows, vocabulary] in fp32. They take much more memory than `cross_entropy` does."""
        if self._head is None:
            return self._output.float()
        return self._head.transform(self._head(self._output)).float()


class _Loss(torch.autograd.Function):
    """Takes the gradient while a chunk's logits exist, so that none is computed twice.

    The gradient of rows that train must wait for each token's weight in the loss. So that of their
    logits is kept until the backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, trained: Tensor | None, targets: Tensor, head: Head
    ) -> Tensor:
        losses = torch.empty_like(targets, dtype=torch.float32)
        hidden_gradient = torch.empty_like(hidden)
        trained_rows = 0 if trained is None else len(trained)
        aligned_rows = math.ceil(trained_rows / _ALIGNMENT) * _ALIGNMENT
        kept = hidden.new_empty((len(hidden), aligned_rows), dtype=head.dtype)
        kept[:, trained_rows:] = 0
        columns = slice(None) if head.token_adapter is None else head.token_adapter.ids
        for start in range(0, len(hidden), head.chunk_rows):
            chunk = slice(start, start + head.chunk_rows)
            logits = head.transform(head.project(hidden[chunk], trained))
            losses[chunk], gradient = head.kernels.cross_entropy(logits, targets[chunk])
            gradient = head.transform.back(gradient, logits)
            if ctx.needs_input_grad[0]:
                hidden_gradient[chunk] = head.project_back(gradient, trained)
            if trained is not None:
                kept[chunk, :trained_rows] = gradient[:, columns]
            del logits, gradient  # or they would last while the next chunk's are made
        features = None if trained is None else head.features(hidden)
        ctx.trained_rows = trained_rows
        ctx.save_for_backward(hidden_gradient, kept, features)
        return losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden_gradient, kept, features = ctx.saved_tensors
        weights = upstream[:, None]
        of_hidden = of_trained = None
        if ctx.needs_input_grad[0]:
            of_hidden = (hidden_gradient * weights).to(hidden_gradient.dtype)
        if ctx.needs_input_grad[1]:
            of_trained = (kept.T @ (features * weights).to(kept.dtype))[: ctx.trained_rows]
        return of_hidden, of_trained, None, None

"""One pack under context parallelism, on real processes, against the same pack unsplit."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from lit_sft.data.batches.loaders import dropout_keys
from lit_sft.data.batches.packing import FILLER, long_ones, pack
from lit_sft.models.build import set_recompute
from lit_sft.models.tuning.full import Full
from lit_sft.models.tuning.lora import Lora
from lit_sft.parallel import gradients
from lit_sft.parallel.mesh.groups import Group
from tests import families, tiny
from tests.cases import spare
from tests.models.test_neighbours import tree_of_samples

# Both ranks' rows of `read_at` are padded to their entire share of this pack, though one is unread.
ALMOST_ALL_READ = [tiny.sample([5, 6], [7, 8, 9])]


def weighted_loss(answers):
    """It is not linear in the tokens' losses, and it reads the logits too."""
    totals = sum(logits.logsumexp(1).sum() for logits, _ in answers.in_chunks())
    return answers.cross_entropy().sum().square() / 1000 + totals / 50


def loss_and_gradients(lm, packed):
    lm.zero_grad()
    loss = weighted_loss(lm.answers(packed))
    loss.backward()
    return loss.detach(), [gradients.ensure(p) for p in lm.trainable.values()]


def compare_with_the_unsplit_pack(path, method, recompute):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    lm = tiny.load(path, method).train()
    if isinstance(method, Lora):
        tiny.disturb(lm)
    set_recompute(lm, recompute, tiles=2)
    lm.context_group = Group(init_device_mesh("cpu", (ranks,)))
    for samples in (tree_of_samples(0, longest=70), ALMOST_ALL_READ, [FILLER]):
        keys = [dropout_keys(torch.tensor(s.inputs).numpy(), seed=0, step=0) for s in samples]
        is_long = long_ones((len(s.inputs) for s in samples), lm.short_length)
        entire = pack(samples, keys, is_long=is_long)
        wanted_loss, wanted = loss_and_gradients(lm, entire)
        part = entire.padded(entire.tokens + -entire.tokens % ranks).part(rank, ranks)
        loss, ours = loss_and_gradients(lm, part)
        gradients.all_reduce(lm.trainable.values())
        torch.testing.assert_close(loss, wanted_loss, atol=0, rtol=1e-5)
        largest = max(float(gradient.abs().max()) for gradient in wanted)
        assert largest > 0 or samples == [FILLER]
        torch.testing.assert_close(ours, wanted, atol=1e-5 * largest, rtol=0)


LORA = Lora(targets="all", dropout=0.2)
# The tiny families have 4 heads and 2 key heads. 4 ranks repeat the keys, and 3 need padding.
USUAL = [
    ("13b", 4, LORA, "none"),  # ALiBi, with 6 heads
    ("gemma2", 2, LORA, "full"),  # windows and soft caps
    ("gpt_oss", 3, Full(), "none"),  # sinks that train
    ("phi3-longrope", 4, LORA, "selective"),  # transformers' own layers
]
OTHERS = [
    (name, ranks, method, "none")
    for name in families.PACKED
    if not name.startswith("qwen3_5")
    for ranks, method in ((2, LORA), (3, Full()))
]


@pytest.mark.parametrize(
    ("name", "ranks", "method", "recompute"), [*USUAL, *(spare(*case) for case in OTHERS)]
)
def test_the_same_loss_and_gradients(cli, models, name, ranks, method, recompute):
    path = models[name] if name == "13b" else families.make(name, cli.folder / "model")
    cli.call(compare_with_the_unsplit_pack, path, method, recompute, ranks=ranks)

import math
import threading
from concurrent.futures import Future

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_sft.data.batches.balance import DataShard, PackLimit, SortedSequences, balance_step
from lit_sft.data.batches.loaders import TrainSteps
from lit_sft.data.batches.order import Order
from lit_sft.data.batches.packing import pack
from lit_sft.training.datamodule import SFTDataModule
from tests import tiny

SMALL = st.integers(1, 9)
# Of two tokens, so that many begin alike.
SEQUENCES = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=30), min_size=1, max_size=40)


def sort(sequences):
    return SortedSequences.of([np.array(ids) for ids in sequences], sharing=True)


def step_maker(model, train, **options):
    options = {"val_size": 0, "global_batch_size": 256} | options
    data = SFTDataModule(model, train=str(train), **options)
    return data.read_splits().step_maker()


@given(size=st.integers(1, 200), batch=st.integers(1, 64), seed=SMALL, epoch=SMALL)
def test_an_epoch_holds_each_record_once(size, batch, seed, epoch):
    steps = math.ceil(size / batch)
    records = [Order(size, batch, seed).records(epoch * steps + step) for step in range(steps)]
    assert sorted(np.concatenate(records)) == list(range(size))


@given(sequences=SEQUENCES, micro=SMALL, ranks=SMALL, least=SMALL)
def test_a_step_is_balanced_with_every_record_and_in_lockstep(sequences, micro, ranks, least):
    size = len(sequences)
    by_rank = balance_step(sort(sequences), PackLimit(records=micro), DataShard(0, ranks, least))
    assert sorted(place for packs in by_rank for group in packs for place in group) == [
        *range(size)
    ]
    assert [len(packs) for packs in by_rank] == [
        max(least, math.ceil(size / ranks / micro))
    ] * ranks
    assert max(len(group) for packs in by_rank for group in packs) <= micro


@given(sequences=SEQUENCES, tokens=st.integers(1, 99), ranks=SMALL)
def test_no_pack_passes_a_limit_of_tokens(sequences, tokens, ranks):
    in_order = sort(sequences)
    by_rank = balance_step(in_order, PackLimit(tokens=tokens), DataShard(0, ranks))
    groups = [group for packs in by_rank for group in packs]
    assert sorted(place for group in groups for place in group) == in_order.everything
    assert len({len(packs) for packs in by_rank}) == 1
    for group in groups:
        own = [sequences[in_order.sequences[place]] for place in group]
        prefixes = {tuple(ids[:end]) for ids in own for end in range(1, len(ids) + 1)}
        assert in_order.tokens(group) == len(prefixes) <= max(tokens, *in_order.lengths)
        assert in_order.scores(group) == sum(map(len, prefixes))


def test_records_with_one_long_prefix_go_to_one_rank():
    sequences = [[n % 4] * 400 + [9 + n] * (20 + n % 7) for n in range(64)]
    in_order = sort(sequences)
    by_rank = balance_step(in_order, PackLimit(tokens=4096), DataShard(0, 4))
    prompts = [{sequences[in_order.sequences[place]][0] for place in group} for (group,) in by_rank]
    assert prompts == [{0}, {1}, {2}, {3}]


def test_but_not_at_the_price_of_uneven_ranks():
    in_order = sort([[0] * 400 + [1 + n] * 50 for n in range(64)])
    by_rank = balance_step(in_order, PackLimit(tokens=4096), DataShard(0, 4))
    assert [len(group) for (group,) in by_rank] == [16] * 4


def test_ranks_get_as_many_tokens_on_csl(reference, real_tokenizer_models):
    maker = step_maker(real_tokenizer_models["13b"], reference / "csl/train.json")
    for in_order in maker.survey():
        for limit in (PackLimit(records=8), PackLimit(tokens=2048)):
            by_rank = balance_step(in_order, limit, DataShard(0, 8))
            loads = [sum(map(in_order.tokens, packs)) for packs in by_rank]
            assert max(loads) < 1.05 * min(loads)


def test_a_step_counts_the_tokens_of_all_ranks(models, files):
    maker = step_maker(models["13b"], files["train"], max_length=96, global_batch_size=8)
    steps = [maker.step(0, PackLimit(records=2), DataShard(rank, 2)) for rank in (0, 1)]
    packs = [pack for step in steps for pack in step.packs]
    assert {step.computed_tokens for step in steps} == {sum(len(pack.ids) for pack in packs)}
    assert {step.answer_tokens for step in steps} == {sum(len(pack.targets) for pack in packs)}
    assert steps[0].computed_tokens < steps[0].tokens - steps[0].records


def test_the_next_step_is_made_while_this_one_runs(models, files):
    maker = step_maker(models["13b"], files["train"], max_length=96, global_batch_size=8)
    made, make, position = {n: threading.Event() for n in range(9)}, maker.step, [0]

    def step(number, *rest):
        made[number].set()
        return number, make(number, *rest)

    maker.step = step
    steps = iter(TrainSteps(maker, lambda: PackLimit(records=2), DataShard(), lambda: position[0]))
    assert next(steps)[0] == 0
    assert made[1].wait(60)
    position[0] = 5  # what was made ahead is not taken on trust
    assert next(steps)[0] == 5


def test_an_unfinished_epoch_may_be_collected_on_the_packing_thread(models, files):
    maker = step_maker(models["13b"], files["train"], max_length=96, global_batch_size=8)
    abandoned, outcome = threading.Event(), Future()

    def step(number, *_):
        if number == 1:
            abandoned.wait(60)
            try:
                outcome.set_result(steps.close())  # as the garbage collector would
            except RuntimeError as error:
                outcome.set_exception(error)

    maker.step = step
    steps = iter(TrainSteps(maker, lambda: PackLimit(records=2), DataShard(), lambda: 0))
    next(steps)
    abandoned.set()
    assert outcome.exception(60) is None


@pytest.mark.parametrize(("prefix", "shares"), [(12, False), (40, True)])
def test_a_prefix_is_shared_only_where_that_saves_more_than_gathering_costs(prefix, shares):
    samples = [tiny.sample([7] * prefix + [10 + n] * (220 - prefix), [2]) for n in range(8)]
    in_order = SortedSequences.of([np.array(s.inputs) for s in samples], True, gather_cost=1 / 16)
    packed = pack(samples, shares=any(in_order.shared))
    assert packed.spans.gathers == packed.read_spans.gathers == shares
    assert len(packed.ids) == in_order.tokens(in_order.everything) == 8 * 220 - 7 * prefix * shares

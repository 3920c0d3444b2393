import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_sft.data.batches.loaders import dropout_keys
from lit_sft.data.batches.packing import pack
from lit_sft.data.sample import IGNORE, Sample
from tests import tiny

TOKENS = st.lists(st.integers(0, 1), min_size=1, max_size=6)


def test_a_pack():
    samples = [tiny.sample([5, 6], [7, 2]), tiny.sample([8], [2]), tiny.sample([5, 6], [9, 2])]
    packed = pack(samples)
    assert packed.ids.tolist() == [5, 6, 7, 9, 8]
    assert packed.positions.tolist() == [0, 1, 2, 2, 0]
    assert packed.paths.tolist() == [[0, 1, 2], [4, -1, -1], [0, 1, 3]]
    assert packed.read_at[packed.answer_rows].tolist() == [1, 2, 4, 1, 3]
    assert packed.targets.tolist() == [7, 2, 2, 9, 2]
    assert packed.spans.query_offsets.tolist() == [0, 3, 4, 5]
    assert packed.spans.key_offsets.tolist() == [0, 3, 6, 7]
    assert packed.spans.key_index.tolist() == [0, 1, 2, 0, 1, 3, 4]
    assert packed.read_spans.query_offsets.tolist() == [0, 2, 3, 4]
    assert len(pack([]).targets) == 0


@given(st.lists(st.tuples(TOKENS, TOKENS, TOKENS, TOKENS), min_size=1, max_size=8), st.booleans())
def test_any_samples_make_a_tree(dialogues, pad):
    samples = []
    for question, answer, second, last in dialogues:
        labels = [IGNORE] * len(question) + answer + [IGNORE] * len(second) + last
        samples.append(Sample(question + answer + second + last, labels, len(labels) - len(last)))
    packed = tiny.training_pack(samples)
    prefixes = {tuple(s.ids[:end]) for s in samples for end in range(1, len(s.ids))}
    assert len(packed.ids) == len(prefixes)

    def context(token):
        """The ids that lead to a token, by the samples' own paths."""
        row, position = (packed.paths == token).nonzero()[0].tolist()
        return samples[row].ids[: position + 1]

    wanted = [(s.ids[:n], y) for s in samples for n, y in enumerate(s.labels) if y != IGNORE]
    answers = map(context, packed.read_at[packed.answer_rows])
    assert list(zip(answers, packed.targets.tolist(), strict=True)) == wanted
    prompts = [context(token) for token in packed.read_at[packed.prompt_rows]]
    assert prompts == [sample.ids[: sample.prompt_length] for sample in samples]

    packed = packed.padded(len(packed.ids) + 200 * pad)
    everything = torch.arange(len(packed.ids))
    for spans, queries in ((packed.spans, everything), (packed.read_spans, packed.read_at)):
        for path, own in zip(spans.paths, queries.split(spans.query_lengths), strict=True):
            assert torch.equal(path[-len(own) :], own)
            if path[-1] < len(prefixes):  # not padding
                assert packed.ids[path].tolist() == context(path[-1])


def test_tokens_whose_dropout_differs_are_not_shared():
    twins = [tiny.sample([5, 6], [7, 2])] * 2
    assert len(pack(twins).ids) == 3
    assert len(pack(twins, [dropout_keys(np.arange(3), 0, step) for step in (0, 1)]).ids) == 6


def test_a_key_follows_from_the_seed_the_step_and_the_tokens_so_far():
    ids = np.arange(100) % 7
    keys = dropout_keys(ids, seed=1, step=2)
    assert len(set(keys)) == 100
    changed = np.where(np.arange(100) == 40, 9, ids)
    assert (dropout_keys(changed, 1, 2) == keys).tolist() == [True] * 40 + [False] * 60
    swapped = ids[[1, 0, *range(2, 100)]]
    for other in (dropout_keys(swapped, 1, 2), dropout_keys(ids, 2, 1), dropout_keys(ids, 1, 3)):
        assert not (other == keys).any()
    # Checkpoints resume by these very numbers.
    assert dropout_keys(np.array([5, 6]), 42, 7).tolist() == [644077578, 881414007]


def test_each_bit_of_a_key_is_fair_even_in_a_text_of_one_token():
    keys = dropout_keys(np.zeros(20000, dtype=np.int32), 0, 0)
    bits = keys[:, None] >> np.arange(32) & 1
    assert np.abs(bits.mean(0) - 0.5).max() < 0.015

"""Nothing passes from one record of a pack to another, whatever mechanism a family has."""

import random

import pytest
import torch

from lit_sft import Generation
from lit_sft.models.tuning.full import Full
from tests import families, tiny
from tests.cases import spare
from tests.plain_loop import mean_loss

LONG = families.SHORT_LENGTH


def tree_of_samples(seed, longest=150):
    """Some are shorter than a convolution, and some longer than a chunk of the recurrence. Most
    start as an earlier one does, for any number of tokens."""
    rng, samples = random.Random(seed), []
    for length in rng.sample([2, 2, 3, 4, 5, 9, LONG + 1, LONG + 2, 65, 66, 67, longest], 12):
        other = rng.choice(samples).ids if samples and rng.random() < 0.8 else []
        start = other[: rng.choice([1, 2, 3, rng.randint(0, len(other)), len(other)])]
        ids = (start + rng.choices(range(2, tiny.VOCABULARY), k=length))[:length]
        cut = rng.randint(1, length - 1)
        samples.append(tiny.sample(ids[:cut], ids[cut:]))
    return samples


@pytest.mark.parametrize("name", families.PACKED)
def test_a_loss_is_the_same_in_a_pack_as_alone(name, tmp_path):
    lm = tiny.load(families.make(name, tmp_path)).eval()
    samples = tree_of_samples(0, longest=70)
    with torch.no_grad():
        alone = torch.cat([lm(lm.pack([sample])) for sample in samples])
        packed = lm.pack(samples)
        assert len(packed.ids) < sum(len(sample.inputs) for sample in samples)
        torch.testing.assert_close(lm(packed), alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", [0, 1, spare(2)])
@pytest.mark.parametrize("name", ["qwen3_5_text", "gpt_oss", "deepseek_v3", "phi3-longrope"])
def test_all_gradients_of_a_tree_are_those_of_transformers(name, seed, tmp_path):
    base = families.make(name, tmp_path)
    lm, theirs = (
        tiny.load(base, Full(), kernels="auto" if seed else "plain"),
        families.pretrained(base),
    )
    samples = tree_of_samples(seed, longest=255)
    packed = lm.pack(samples)
    loss, wanted = lm(packed.padded(len(packed.ids) + seed)).mean(), mean_loss(theirs, samples)
    torch.testing.assert_close(loss, wanted, atol=1e-5, rtol=0)
    (loss + wanted).backward()
    ours = {name: parameter.grad for name, parameter in lm.trainable.items()}
    gradients = {name: parameter.grad for name, parameter in theirs.named_parameters()}
    torch.testing.assert_close(ours, gradients, atol=2e-5, rtol=1e-4)


def greedy(model, sample, tokens):
    """With no cache, so that each token follows from the entire sequence so far."""
    ids = sample.ids[: sample.prompt_length]
    for _ in range(tokens):
        ids = [*ids, int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax())]
    return ids[sample.prompt_length :]


@pytest.mark.parametrize("name", ["qwen3_5_text", "gpt_oss", "deepseek_v3", "phi3-longrope"])
@torch.no_grad()
def test_the_engine_keeps_sequences_apart(name, tmp_path):
    """Prompts share a start, come in chunks, and return to the queue. Under LongRoPE, one answer
    and one reference make a short prompt long."""
    base = families.make(name, tmp_path)
    lm, theirs = tiny.load(base).eval(), families.pretrained(base)
    samples = tree_of_samples(1)
    ids = max(samples, key=lambda sample: len(sample.ids)).ids
    samples += [tiny.sample(ids[: LONG - 1], ids[:n]) for n in (1, 9)]
    samples.append(tiny.sample(ids[:100], ids[:2]))
    texts = [greedy(theirs, sample, 4) for sample in samples]
    wanted = torch.cat([lm(lm.pack([sample])) for sample in samples])
    for capacity in ({}, {"rows": 5, "tokens": 400, "pass_tokens": 32}):
        tokens, losses = tiny.generate(lm, samples, Generation(4), [], **capacity)
        assert tokens == texts
        torch.testing.assert_close(losses, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["qwen3_5_text", "gpt_oss", "deepseek_v3"])
def test_beams_are_those_of_transformers(name, tmp_path):
    base = families.make(name, tmp_path)
    lm, theirs = tiny.load(base).eval(), families.pretrained(base)
    samples = [tiny.sample(list(range(5, end)), [1]) for end in (7, 20)]
    wanted = []
    for sample in samples:
        ids = torch.tensor([sample.ids[:-1]])
        options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 4, "num_beams": 2}
        wanted.append(theirs.generate(ids, **options, eos_token_id=1)[0, ids.size(1) :].tolist())
    assert tiny.generate(lm, samples, Generation(4, num_beams=2), [1])[0] == wanted

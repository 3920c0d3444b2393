"""The balancing loss against transformers' own, taken for one sequence and one layer at a time."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from lit_sft import Lora
from lit_sft.data.sample import Example
from lit_sft.models import build
from lit_sft.models.tuning.full import Full
from lit_sft.objectives import SFT, SimPO
from lit_sft.storage.checkpoint import Checkpoint
from lit_sft.training.load_balancing import LoadBalancing
from tests import families, tiny
from tests.python_job import PythonJob

ROWS = tiny.records(4, seed=3)
CPU = torch.device("cpu")


def routed(model, sample):
    """What each router returns for one sample."""
    results = []
    routers = (m for name, m in model.named_modules() if name.endswith((".gate", ".router")))
    hooks = [
        m.register_forward_hook(lambda _m, _x, output: results.append(output)) for m in routers
    ]
    model(torch.tensor([sample.inputs]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return results


def their_loss(model, sample, family):
    losses = []
    for output, _, chosen in routed(model, sample):
        experts, top_k = output.size(1), chosen.size(1)
        if family == "deepseek_v3":  # equations 17 to 20 of its report, times the experts per token
            shares = output.sigmoid() / output.sigmoid().sum(1, keepdim=True)
            fractions = chosen.flatten().bincount(minlength=experts) * experts / chosen.numel()
            losses.append(top_k * (fractions * shares.mean(0)).sum())
        else:
            logits = output.log() if family == "gemma4_text" else output
            losses.append(load_balancing_loss_func((logits,), experts, top_k))
    return torch.stack(losses).mean()


@pytest.mark.parametrize(
    ("family", "mode", "tiles"),
    [
        ("mixtral", "none", 1),
        ("gpt_oss", "full", 1),
        ("granitemoe", "selective", 3),
        ("deepseek_v3", "selective", 1),
        ("gemma4_text", "full", 1),
    ],
)
def test_the_loss_and_its_gradients_are_those_of_each_sequence_alone(family, mode, tiles, tmp_path):
    base = families.make(family, tmp_path)
    lm, theirs = tiny.load(base, Full()).train(), families.pretrained(base)
    build.set_recompute(lm, mode, tiles)
    chat_format = tiny.chat_format(base)
    samples = [tiny.encode(chat_format, row) for row in ROWS]
    packed = lm.pack(samples)
    assert packed.spans.gathers

    _, penalty = LoadBalancing(lm, SFT(), 0.5, CPU).run(packed, lambda: lm(packed))
    weighted = zip(packed.answer_lengths, samples, strict=True)
    wanted = 0.5 * sum(length * their_loss(theirs, each, family) for length, each in weighted)
    torch.testing.assert_close(penalty, wanted)
    (penalty + wanted).backward()
    gradients = {name: p.grad for name, p in theirs.named_parameters() if p.grad is not None}
    ours = {name: lm.trainable[name].grad for name in gradients}
    torch.testing.assert_close(ours, gradients, atol=1e-4, rtol=1e-4)


def test_the_two_sequences_of_a_pair_share_its_weight(tmp_path):
    base = families.make("mixtral", tmp_path)
    lm, theirs = tiny.load(base, Full()), families.pretrained(base)
    samples = [tiny.sample([5, 6, 7], [8, 9]), tiny.sample([5, 6, 7], [10, 11, 12, 13])]
    packed = lm.pack(samples)
    packed.examples = [Example(samples)]
    _, penalty = LoadBalancing(lm, SimPO(), 1, CPU).run(packed, lambda: lm(packed))
    torch.testing.assert_close(penalty, sum(their_loss(theirs, s, "mixtral") for s in samples) / 2)


def scores_of_fit(base, **options):
    job = PythonJob(base, {"train": tiny.write(Path("rows.json"), ROWS), "val_size": 0})
    module, scores = job.module(**options), []
    note = LambdaCallback(on_train_batch_end=lambda _t, _m, out, *_: scores.append(out))
    job.fit(module=module, logger=False, callbacks=[note], max_epochs=8)
    return module, [each["recent_scores"] for each in scores]


def test_the_loss_is_on_where_routers_train_and_makes_them_more_even(python):
    base = families.make("mixtral", Path("base").resolve(), router_aux_loss_coef=5.0)
    module, scores = scores_of_fit(base, finetuning="full", learning_rate=0.01)
    assert module.load_balancing == 5
    assert scores[-1]["balancing_loss"] < scores[0]["balancing_loss"]
    assert scores[0]["expert_evenness"] <= 0.8 < scores[-1]["expert_evenness"]  # one of 5 was idle


def test_frozen_routers_have_no_loss_and_their_evenness_is_logged(python):
    base = families.make("mixtral", Path("base").resolve())
    _, scores = scores_of_fit(base, lora=Lora(dropout=0), learning_rate=0.0)
    theirs, chat_format = families.pretrained(base), tiny.chat_format(base)
    by_sample = [routed(theirs, tiny.encode(chat_format, row))[:-1] for row in ROWS]
    by_layer = (torch.cat([own[2] for own in layer]) for layer in zip(*by_sample, strict=True))
    used = [torch.distributions.Categorical(x.flatten().bincount().float()) for x in by_layer]
    evenness = sum(each.perplexity().item() for each in used) / len(used) / 5
    assert scores[0] == {"expert_evenness": pytest.approx(evenness, abs=1e-5)}


def test_a_run_that_began_without_the_loss_goes_on_without_it():
    stored = tiny.ASSETS / "stored/families-v1/qwen2_moe/run/checkpoints/step-00000002.ckpt"
    assert Checkpoint.load(stored).auto_settings["model.load_balancing"] == 0

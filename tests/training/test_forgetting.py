"""How far a tuned model has moved from its base, against transformers and peft."""

from unittest.mock import patch

import pytest
import torch
from peft import PeftModel

from lit_sft import SFTDataModule, SFTModule
from lit_sft.comparison.table import read_columns
from lit_sft.data.sample import IGNORE
from lit_sft.objectives import DPO
from lit_sft.training import forgetting
from tests import plain_loop, tiny
from tests.python_job import PythonJob

GENERAL = [*tiny.records(3, seed=8), *tiny.dialogues(2), {"text": "rain stops the trains at noon"}]
SCORES = ("test/forgetting-kl", "test/forgetting-loss-change")


def measured(python, module, general=GENERAL, run=None, **options):
    (scores,) = python.ours(run=run).test(module, python.data(forgetting=general, **options))
    return [scores[name] for name in SCORES]


@torch.no_grad()
def by_definition(base, tuned, samples):
    def distributions(model):
        logits = torch.cat([model(torch.tensor([s.ids[:-1]])).logits[0] for s in samples])
        labels = torch.tensor([label for s in samples for label in s.labels[1:]])
        return torch.distributions.Categorical(logits=logits[labels != IGNORE])

    kl = torch.distributions.kl_divergence(distributions(base), distributions(tuned)).mean()
    rise = plain_loop.mean_loss(tuned, samples) - plain_loop.mean_loss(base, samples)
    return [kl.item(), rise.item()]


@pytest.mark.parametrize("finetuning", ["lora", "full"])
def test_it_is_the_plain_computation_and_leaves_the_model_as_it_was(python, models, finetuning):
    python = PythonJob(models["llama"], python.files)
    module = python.module(finetuning=finetuning, learning_rate=0.02)
    assert measured(python, module, run="run") == [0, 0]
    python.fit(module=module, run="run")
    split = python.data(forgetting=GENERAL).read_splits("test").splits["forgetting"]
    samples = [sample for index in range(len(split)) for sample in split.sequences(index)]
    tuned = plain_loop.pretrained("run/model" if finetuning == "full" else python.name)
    if finetuning == "lora":
        tuned = PeftModel.from_pretrained(tuned, "run/adapter")
    wanted = by_definition(plain_loop.pretrained(python.name), tuned, samples)
    assert wanted[0] > 0.001

    (without,) = python.ours().test(module, python.data())
    assert measured(python, module, run="run") == pytest.approx(wanted, abs=1e-5)
    assert read_columns(["run"])[1].differences["forgetting-kl"].value == pytest.approx(
        wanted[0], abs=1e-4
    )
    loaded = SFTModule.load_from_checkpoint("run/checkpoints/last.ckpt")
    with patch.object(forgetting, "_LOGPROBS_AT_ONCE", 1):  # a group for each sequence
        (scores,) = python.ours().test(loaded, python.data(forgetting=GENERAL))
    assert scores == pytest.approx(without | dict(zip(SCORES, wanted, strict=True)), abs=1e-5)


def test_the_tasks_own_settings_do_not_apply(python, preferences):
    _, module = python.fit(max_epochs=1)
    wanted = pytest.approx(measured(python, module))
    assert measured(python, module, instruction="Sum up:", max_samples=2) == wanted
    module.objective = DPO()
    assert measured(python, module, test=preferences["pairs"]["test"]) == wanted


def test_the_bundled_records_are_half_chinese(models, files):
    data = SFTDataModule(models["13b"], test=files["test"], forgetting=True)
    split = data.read_splits("test").splits["forgetting"]
    questions = [split.record(index).messages[0].content for index in range(len(split))]
    assert (len(set(questions)), sum(map(str.isascii, questions))) == (40, 20)

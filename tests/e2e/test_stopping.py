"""A tuned model ends its answers by itself."""

import pytest

from tests import tiny
from tests.launching import Launcher

ANSWERS = {"rain": "noon", "ships": "the rain in town stops at noon", "town": "ships and trains"}


@pytest.fixture(scope="module", params=["13b", "llama"])
def overfitted(request, models, tmp_path_factory):
    cli = Launcher(tmp_path_factory.mktemp("overfitted"))
    rows = [{"instruction": question, "output": answer} for question, answer in ANSWERS.items()]
    records = tiny.write(cli.folder / "records.json", rows)
    cli(
        *("fit", "--run=run", "--model.name_or_path", models[request.param]),
        *("--model.lora.targets=all", "--model.lora.dropout=0", "--model.learning_rate=0.01"),
        *("--model.generation.max_new_tokens=30", "--data.train", records, "--data.test", records),
        *("--data.max_length=96", "--trainer.max_steps=40", "--trainer.accelerator=cpu"),
    )
    return cli


def answers(cli):
    return [line["predict"] for line in cli.predictions("run/test")]


def test_an_overfitted_model_stops_where_its_answers_do(overfitted):
    overfitted("test", "--run=run")
    assert answers(overfitted) == list(ANSWERS.values())


@pytest.mark.parametrize(
    ("strategy", "beams"), [("zero3", 1), ("fsdp", 1), ("fsdp", 2)], ids=["zero3", "fsdp", "beams"]
)
def test_sharded_ranks_that_stop_at_different_tokens_all_finish(overfitted, strategy, beams):
    """Each batch is one record, so the two ranks have answers of different lengths."""
    one_by_one = ("--data.max_length=32", "--data.micro_batch_size=1")
    options = ("--config", strategy, f"--model.generation.num_beams={beams}", *one_by_one)
    overfitted("test", "--run=run", *options, ranks=2)
    assert overfitted.json("run/test/predict_results.json")["predict_samples"] == 3
    assert answers(overfitted) == list(ANSWERS.values())

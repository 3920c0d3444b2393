import json
import shutil
import sys

import pytest

from lit_sft.data.tokenize.encoder import Encoder
from tests import tiny


@pytest.fixture
def check(cli, models):
    shutil.copytree(models["13b"], cli.folder / "model", ignore=shutil.ignore_patterns("*.bin*"))
    return lambda *arguments: cli("check", "--model.name_or_path=model", *arguments).out


def test_the_counts(cli, check, models):
    rows = [{"instruction": "title", "input": f"rain {n}", "output": "noon"} for n in range(6)]
    rows += [rows[0], rows[1] | {"output": "town"}, rows[2] | {"input": "rain " * 99}]
    train = tiny.write(cli.folder / "train.json", [*rows, rows[3] | {"output": "rain " * 99}])
    test = tiny.write(cli.folder / "test.json", [rows[4] | {"input": " rain  4"}, *tiny.records(2)])
    sizes = ("--data.max_length=40", "--data.val_size=2", "--data.skip_bad_records=true")
    report = json.loads(check("--data.train", train, "--data.test", test, *sizes, "--json"))
    encoder = Encoder(tiny.chat_format(models["13b"]), 40, 256, tiny.VOCABULARY)
    samples = [encoder.to_train(tiny.record(row)).sequences[0] for row in rows]
    assert report["train"].items() > {
        ("records", 9),
        ("tokens", sum(len(sample.ids) for sample in samples)),
        ("answer_tokens", sum(len(sample.ids) - sample.prompt_length for sample in samples)),
        *{"truncated": 1, "skipped": 1, "held_out": 2}.items(),
        *{"duplicates": 1, "same_prompt_other_answer": 1}.items(),
    }
    assert sum(entry["records"] for entry in report["train"]["histogram"]) == 9
    assert (report["test"]["records"], report["test"]["also_in_train"]) == (3, 1)
    assert not (cli.folder / "logs").exists()


def test_a_sample_shows_what_is_learned_and_stays_text(cli, check):
    row = {"instruction": "[red]a[/b] :smile: \x1b[2J", "output": "标题"}
    shown = check("--data.train", tiny.write(cli.folder / "train.json", [row]))
    assert "\x1b" not in shown
    joined = shown.replace("│", "").replace("\n", "")
    assert "<reserved_106>[red]a[/b] :smile: \\x1b[2J<reserved_107>⟦标题</s>⟧" in joined


def use_ascii():
    """As PYTHONIOENCODING=ascii would."""
    sys.stdout.reconfigure(encoding="ascii")
    sys.stderr.reconfigure(encoding="ascii")


def test_an_ascii_locale(cli, models, files):
    arguments = ("--model.name_or_path", models["13b"], "--data.train", files["train"])
    assert "⟦" in cli("check", *arguments, before=use_ascii).out

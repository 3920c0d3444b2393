"""What results say beside their scores: cut answers, overlap with training, and the files."""

import json
import re
import shutil
from pathlib import Path

from lit_sft.data.tokenize import overlap
from lit_sft.inference.request import Request
from lit_sft.storage.run.folder import Run
from tests import tiny


def test_the_answers_that_were_cut_off_are_counted_and_marked(python, cli, logged, monkeypatch):
    add_token = Request.add_token

    def stop_after_long_prompts(request, token, score):
        add_token(request, request.stop[0] if request.sample.prompt_length > 20 else 50, score)

    monkeypatch.setattr(Request, "add_token", stop_after_long_prompts)
    inputs = ["rain", "rain in town " * 9, "noon"]
    rows = [{"input": text, "output": "ships", "source": text[:6]} for text in inputs]
    data = python.data(test=tiny.write(Path("a.json"), rows))
    python.ours(run="run").test(python.module(), data, verbose=False)
    assert [line["cut_off"] for line in cli.lines("run/test-base")] == [True, False, True]
    results = cli.json("run/test-base/predict_results.json")
    assert results["predict_cut_off"] == 2
    assert results["by_source"]["rain i"]["predict_cut_off"] == 0
    assert "predict_also_in_train" not in results
    assert "2 of the 3 answers were cut off, at 5 new tokens" in logged.text
    assert f"Evaluating 3 records of {Path('a.json').absolute()}" in logged.text


def test_overlap_counts_the_inputs_that_the_weights_were_trained_on(python, cli, logged):
    rows = [{"instruction": "title", "input": f"rain {n}", "output": "ships"} for n in range(10)]
    train = tiny.write(Path("train.json"), rows)
    respelled = [row | {"instruction": "name", "input": f" {row['input']}"} for row in rows]
    test = tiny.write(Path("test.json"), [*respelled, {"input": "noon", "output": "ships"}])
    python.files = {"train": train, "val_size": 3, "test": test}
    python.fit(run="run", max_steps=1)
    assert cli.json("run/train_results.json")["val_also_in_train"] == 0
    Path(train).unlink()

    def count():
        module = python.module(adapter="run/adapter")
        python.ours(run="other").test(module, python.data(), verbose=False)
        results = cli.json("other/test/predict_results.json")
        assert results["predict_samples"] == 11
        return results["predict_also_in_train"]

    assert count() == 7  # the three that were held out do not count
    assert "7 of the 11 records have an input that is also in the training data" in logged.text
    stored = Path("run", "train_inputs.json")
    stored.write_text(stored.read_text().replace('"hashes": "', '"hashes": "AAAA'))
    assert count() is None
    stored.unlink()
    assert count() is None


def test_the_hashes_that_runs_have_stored_stay_valid(python):
    rows = [{"instruction": "title", "input": "雨 stops", "output": "a"}, tiny.dialogue(*"abcd")]
    data = python.data(test=tiny.write(Path("a.json"), rows))
    stored = [341965155604583133, 1201087300252504709, 5330298953647369683, 6533178538450921279]
    assert overlap.hashes_of(data.read_splits("test").splits["test"]).tolist() == stored


def test_an_input_that_many_records_share_makes_no_copies(python):
    def split(*questions):
        rows = [{"instruction": question, "input": "none", "output": "a"} for question in questions]
        data = python.data(test=tiny.write(Path("a.json"), rows))
        return data.read_splits("test").splits["test"]

    hashes = overlap.hashes_of(split("rain", "town"))
    assert overlap.find(split("Rain", "noon"), hashes).tolist() == [True, False]


def test_a_bare_test_takes_the_last_run_and_shows_its_files_and_counts(cli, job, files):
    short = (*job(), "--trainer.max_steps=1", "--data.val", files["train"])
    cli("fit", *short)
    assert re.search(r"val/also_in_train +19", cli("fit", *short, "--run=out/B").out)
    said = cli("test", "--data.test", files["train"])
    assert "Using the run out/B" in said.err
    assert re.search(rf"Data: +{re.escape(files['train'])}\n", said.out)
    assert re.search(r"cut_off\W+19\W+also_in_train\W+19", said.out)
    (result,) = json.loads(cli("compare", "--json", "out/B").out)["results"]
    assert (result["cut_off"], result["also_in_train"]) == (19, 19)


def test_the_latest_run_outlasts_edits_deletions_and_a_move(tmp_path, monkeypatch):
    project = tmp_path / "project"
    project.mkdir()
    monkeypatch.chdir(project)
    runs = [Run(Path("logs/m/version_0")), Run(project / "out/B"), Run(tmp_path / "elsewhere")]
    for run in runs:
        run.path.mkdir(parents=True)
        run.config_file.touch()
        run.make_latest()
    runs[0].config_file.write_text("# edited")
    assert Run.latest() == runs[2]
    shutil.rmtree(runs[2].path)
    monkeypatch.chdir(project.rename(tmp_path / "moved"))
    assert Run.latest() == Run(Path("out/B"))

"""Flip a bit in each kind of file that we store, or cut it short, and then use it.

The outcome must be that of the intact file, if need be by a rebuild, or a refusal that names it.
"""

import io
import random
import shutil
import zipfile
from dataclasses import make_dataclass, replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from peft import LoraConfig
from safetensors.torch import load, load_file, save_file

from lit_sft import SFTModule, UserError
from lit_sft.cli.score import score
from lit_sft.console import warn_once
from lit_sft.export import model_card
from lit_sft.models.trained import Provenance
from lit_sft.objectives import DPO
from lit_sft.storage import reference as reference_files
from lit_sft.storage.adapter import read_adapter, write_adapter
from lit_sft.storage.run.folder import read_checkpoint
from lit_sft.storage.run.model import RunModel
from lit_sft.training.rate_search import RateSearch, Trial
from tests.python_job import PythonJob


def flipped(content, bit):
    damaged = bytearray(content)
    damaged[bit // 8] ^= 1 << bit % 8
    return bytes(damaged)


def damages(content, count):
    """A fifth are cuts. The ends get more than their share of flips, as the headers are there."""
    rng = random.Random(0)
    bits = range(8 * len(content))
    yield b""
    for number in range(count):
        if number % 5 == 0:
            yield content[: rng.randrange(len(content))]
        else:
            yield flipped(content, rng.choice(rng.choice([bits, bits[:8000], bits[-8000:]])))


def refusals(path, use, count, warned=None, before=lambda: None):
    """How many of the damages are refused. With `warned`, a warning may stand for a refusal."""
    before()
    content, refused = path.read_bytes(), 0
    intact = use()
    for damaged in damages(content, count):
        before()
        path.write_bytes(damaged)
        if warned:
            warned.clear()
        try:
            result = use()
        except UserError as error:
            assert str(path) in str(error) + (warned.text if warned else "")
            refused += 1
        else:
            assert result == intact or (warned and str(path) in warned.text)
    return refused


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return value.numpy().tobytes() if isinstance(value, torch.Tensor) else value


@pytest.fixture
def run(python):
    return python.fit(run="run", max_epochs=1)[0].run


def opened():
    """All that `export` and `chat` take from a run."""
    tuned = RunModel.open("run", None)
    adapter, base = tuned.weights, tuned.base
    settings = tuned.settings
    return adapter.digest(), adapter.provenance, base.fingerprint, settings


def test_a_checkpoint(run):
    path = run.last_checkpoint
    assert refusals(path, lambda: plain(read_checkpoint(path)), 300) > 150


def test_a_tensor_that_the_zip_marks_as_a_folder(run):
    """The one bit that no checksum of the zip covers, and that torch acts on."""
    content = run.last_checkpoint.read_bytes()
    directory = zipfile.ZipFile(io.BytesIO(content)).start_dir
    attributes = content.index(b"archive/data/0", directory) - 8
    run.last_checkpoint.write_bytes(flipped(content, 8 * attributes + 4))
    with pytest.raises(UserError, match=r"last\.ckpt is damaged"):
        SFTModule.load_from_checkpoint(run.last_checkpoint)


def test_checkpoints_get_checksums_even_where_a_program_has_turned_them_off(python):
    torch.serialization.set_crc32_options(False)
    try:
        trainer, _ = python.fit(max_steps=1)
    finally:
        torch.serialization.set_crc32_options(True)
    assert read_checkpoint(trainer.run.last_checkpoint)["step"] == 1


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "adapter_config.json"])
def test_an_adapter(run, name):
    assert refusals(run.adapter_dir / name, opened, 150) > 75


def test_an_adapter_that_is_replaced_while_it_is_read_is_not_damaged(python):
    for steps in (1, 2):
        python.fit(run=f"run-{steps}", max_steps=steps, limit_val_batches=0)
    first, second = (Path(f"run-{steps}/adapter/adapter_model.safetensors") for steps in (1, 2))
    wanted = read_adapter("run-1/adapter").digest()

    def save_meanwhile(content):
        second.replace(first)
        return load(content)

    with patch("lit_sft.models.pretrained.files.load_safetensors", save_meanwhile):
        assert read_adapter("run-1/adapter").digest() == wanted
    adapter = read_adapter("run-1/adapter")
    assert adapter.provenance.step == 2
    assert list(adapter.tensors) == sorted(adapter.tensors)


def test_an_adapter_of_a_later_release_asks_for_an_upgrade(run):
    adapter = RunModel.open("run", None).weights
    later = make_dataclass("Later", [("sampler", str, "new")], bases=(Provenance,), frozen=True)
    write_adapter(replace(adapter, provenance=later("base")), Path("later"))
    with pytest.raises(UserError, match="written by a later release"):
        read_adapter("later")


def test_an_adapter_may_be_changed_on_purpose(run):
    digest = read_adapter("run/adapter").digest()
    LoraConfig.from_pretrained("run/adapter").save_pretrained("run/adapter")
    assert read_adapter("run/adapter").digest() == digest
    path = run.adapter_dir / "adapter_model.safetensors"
    save_file({name: tensor / 2 for name, tensor in load_file(path).items()}, path)
    assert run.read_weights().digest() != digest
    assert run.read_weights().provenance.step is None


@pytest.fixture
def dpo(python, run, preferences):
    """A job on pairs, and the keywords of a module that goes on from the adapter of `run`."""
    options = {"objective": DPO(), "adapter": str(run.adapter_dir)}
    return PythonJob(python.name, preferences["pairs"]), options


def test_the_references_weights(dpo):
    job, options = dpo
    run = job.fit(module=job.module(**options), run="dpo", max_steps=1)[0].run
    tuned = run.read_weights()

    def use():
        try:
            weights = reference_files.find_weights(tuned.provenance.reference, tuned)
            return weights.config, plain(dict(weights.tensors))
        except UserError as error:
            assert "reference/weights.safetensors" in str(error)
            raise UserError(str(path)) from error

    path = run.reference_dir / "weights.safetensors"
    assert refusals(path, use, 100) > 75


def test_the_references_logprobs(dpo):
    """Those of a damaged line are computed again."""
    job, options = dpo

    def logprobs(**resume):
        module = job.module(**options)
        job.fit(module=module, run="dpo", max_steps=1, limit_val_batches=0, **resume)
        return read_checkpoint(Path("dpo/checkpoints/last.ckpt"))["reference"]["logprobs"].sort()[0]

    intact, path = logprobs(), Path("dpo/reference", reference_files.LOGPROBS)
    for damaged in damages(path.read_bytes(), 3):
        path.write_bytes(damaged)
        for name in ("checkpoints", "adapter"):  # as after a kill before the first save
            shutil.rmtree(Path("dpo", name))
        torch.testing.assert_close(logprobs(ckpt_path="last"), intact, atol=1e-4, rtol=0)


def test_a_copy_of_records_that_were_given_in_memory(python):
    data = python.data(train=[{"prompt": "rain", "completion": "noon"}] * 3)
    python.ours(run="run", max_steps=1).fit(python.module(), data)
    (path,) = Path("run/records").iterdir()
    assert refusals(path, lambda: python.data(train=path).setup("fit"), 10) == 11


def test_an_unfinished_search_for_the_learning_rate(tmp_path):
    path = tmp_path / "search.json"
    RateSearch({}, [2, 5], [Trial(0.1, [1.5]), Trial(0.2)]).write(path)
    assert refusals(path, lambda: RateSearch.read(path), 50) > 40


def test_the_config(run, logged):
    """Users may edit it, so a change that leaves it valid is pointed out, and not refused."""
    assert refusals(run.config_file, opened, 150, logged, warn_once.cache_clear) > 50


def test_a_config_that_is_cut_short_is_always_refused(run):
    lines = run.config_file.read_bytes().splitlines(keepends=True)
    for count in range(len(lines)):
        run.config_file.write_bytes(b"".join(lines[:count]))
        with pytest.raises(UserError, match=r"config\.yaml is"):
            run.config()


def test_the_figures_of_training(run):
    assert refusals(run.results_file, opened, 20) == 0


def test_the_scores(python, run, logged):
    python.ours(run="run").test(python.module(), python.data(), ckpt_path="last")
    tuned = RunModel.open("run", None)
    path = run.path / "test/predict_results.json"

    def scores():
        model_card.write_for_export(tuned, {}, "transformers", Path())
        return Path("README.md").read_text().partition("test:")[2]

    intact, content = scores(), path.read_bytes()
    assert "rouge-l" in intact
    for damaged in damages(content, 100):
        path.write_bytes(damaged)
        logged.clear()
        assert scores() in (intact, "")
        assert scores() or f"{path} has changed" in logged.text


def test_the_predictions(python, logged, capsys):
    python.ours(run="run").test(python.module(), python.data())
    path = Path("run/test-base/generated_predictions.jsonl")

    def scores():
        capsys.readouterr()
        score(str(path))
        return capsys.readouterr().out

    assert "rouge-l" in scores()
    assert "has changed" not in logged.text
    assert refusals(path, scores, 100, logged) > 20
    path.write_text('{"predict": "a", "label": "b"}')
    scores()
    assert f"{path} has changed" in logged.text


@pytest.mark.parametrize("suffix", [".arrow", ".json"])
def test_the_token_cache(python, monkeypatch, suffix, logged):
    monkeypatch.setenv("LIT_SFT_CACHE", "cache")
    data = python.data()

    def samples():
        test = data.read_splits("test").splits["test"]
        data.teardown()
        return test.notes, [(test.sequences(n), test.record(n).fields) for n in range(len(test))]

    samples()
    (path,) = Path("cache").glob(f"*{suffix}")
    assert refusals(path, samples, 40) == 0
    assert logged.text.count("is damaged, and is made again") > 35


class Stopped(Exception):
    pass


@pytest.mark.parametrize("name", ["generated_predictions.partial.jsonl", "subject.json"])
def test_the_files_of_an_unfinished_test(python, cli, name):
    def stop(*_):
        raise Stopped

    module, data = python.module(), python.data(test=python.files["train"])
    with pytest.raises(Stopped):
        python.ours(run="run", callbacks=LambdaCallback(on_test_batch_end=stop)).test(module, data)
    folder = Path("run/test-base")
    unfinished = {path: path.read_bytes() for path in folder.iterdir()}

    def restore():
        for path, content in unfinished.items():
            path.write_bytes(content)

    finished = []

    def finish():
        scores = python.ours(run="run").test(module, data, verbose=False)
        finished.append(cli.lines(folder))
        # A line that is made again shares a pack with other records, which rounds its loss anew.
        cli.assert_same_lines(folder, finished[0])
        return scores

    assert refusals(folder / name, finish, 10, before=restore) == 0

"""The loggers that `trainer.logger` names, each with its real package and no network."""

import csv
import json
import os
import struct
import sys
from functools import partial
from unittest.mock import patch

import pytest
import yaml
from lightning.pytorch.callbacks import LearningRateFinder
from lightning_utilities.core.imports import RequirementCache
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

from lit_sft.__main__ import dispatch
from lit_sft.errors import Interrupted, UserError
from tests import tiny
from tests.e2e.faults import callback
from tests.launching import Launcher

QUESTION = '=HYPERLINK("雨")'
OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "SWANLAB_MODE": "offline",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_TRACKING_URI": "sqlite:///mlflow.db",
}


def three_jobs(fit):
    """A run that fails at step 5 with a checkpoint of step 3, then resumed, and then tested."""

    def fail(_, trainer, *__):
        if trainer.global_step == 5:
            raise Interrupted("stopped", 9)

    with patch("tests.e2e.faults.Stop.on_train_batch_end", fail), pytest.raises(Interrupted):
        dispatch(fit)
    dispatch(["fit", "--ckpt_path=last", "--trainer.callbacks=[]", "--model.weight_decay=0.1"])
    dispatch(["test"])


@pytest.fixture(scope="module")
def run(job, tmp_path_factory):
    cli = Launcher(tmp_path_factory.mktemp("logged"))
    test = tiny.write(cli.folder / "test.json", [{"instruction": QUESTION, "output": "rain"}])
    options = [f"--data.test={test}", "--trainer.log_every_n_steps=1", "--run=run"]
    options += ["--trainer.logger=[wandb, mlflow, swanlab, csv]", *callback("Stop", step=0)]
    homes = ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "SWANLAB_ROOT")
    env = OFFLINE | dict.fromkeys(homes, str(cli.folder / "home"))
    fit = ["fit", *map(str, job()), *options]
    cli("--version", env=env, before=partial(three_jobs, fit))
    return cli.folder / "run"


@pytest.fixture(scope="module")
def curve(run):
    """The loss by step, as TensorBoard has it."""
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.step for event in events] == [1, 2, 3, 4, 5, 6]
    return pytest.approx({event.step: event.value for event in events})


def score_of(run):
    results = json.loads((run / "test/predict_results.json").read_bytes())
    return pytest.approx({6: results["predict_loss"]}, abs=1e-4)


def tracked_id(run, package):
    return json.loads((run / "tracking.json").read_bytes())[package]


def test_tensorboard_has_scores_in_hparams_and_a_test_at_the_models_step(run):
    files = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(run)).Reload()
    provider = data_provider.MultiplexerDataProvider(files, str(run))
    context = backend_context.Context(TBContext(data_provider=provider))
    request = api_pb2.ListSessionGroupsRequest(allowed_statuses=[0], slice_size=9)
    (group,) = (
        list_session_groups.Handler(RequestContext(), context, "", request).run().session_groups
    )
    assert group.hparams["model.learning_rate"].number_value == 0.002
    (loss,) = (each for each in group.metric_values if each.name.tag == "test/loss")
    assert {loss.training_step: loss.value} == score_of(run)

    events = EventAccumulator(str(max(run.glob("tensorboard/*")))).Reload()  # the test's
    assert "epoch" not in events.Tags()["scalars"]
    (sample,) = events.Tensors("test/predictions/text_summary")
    assert QUESTION in sample.tensor_proto.string_val[0].decode()


def test_csv_has_each_step_once_and_no_formula(run, curve):
    def rows(name):
        with (run / f"csv/{name}.csv").open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def values(name):
        return [(int(r["step"]), float(r["value"])) for r in rows("metrics") if r["name"] == name]

    assert (dict(values("train/loss")), len(values("train/loss"))) == (curve, 6)
    assert dict(values("test/loss")) == score_of(run)
    assert {"name": "model.weight_decay", "value": "0.1"} in rows("settings")
    assert [row["step"] for row in rows("samples")] == ["3", "3", "6", "6", "6"]
    assert rows("samples")[-1]["input"] == f"'{QUESTION}"


def test_mlflow(run, curve):
    with patch.dict(os.environ, OFFLINE):
        from mlflow import MlflowClient

        client = MlflowClient(f"sqlite:///{run.parent}/mlflow.db")
        (tracked,) = client.search_runs([client.get_experiment_by_name("lit_sft").experiment_id])
        ours = tracked_id(run, "mlflow")
        logged = [client.get_metric_history(ours, f"{name}/loss") for name in ("train", "test")]
    assert (tracked.info.run_id, tracked.info.status) == (ours, "FINISHED")
    assert [{m.step: m.value for m in history} for history in logged] == [curve, score_of(run)]
    changed = "model.weight_decay"
    assert (tracked.data.params[changed], tracked.data.tags[changed]) == ("0.0", "0.1")
    (table,) = run.parent.glob(f"mlruns/*/{ours}/artifacts/test/predictions.json")
    assert json.loads(table.read_bytes())["data"][0][:3] == [6, QUESTION, "rain"]


def leveldb_records(path):
    """wandb and SwanLab both keep an offline run as a LevelDB log, after a header of 7 bytes."""
    content, offset, record = path.read_bytes(), 7, b""
    while offset + 7 <= len(content):
        _, length, kind = struct.unpack_from("<IHB", content, offset)
        record += content[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if (left := -offset % 32768) < 7:
            offset += left
        if kind in (1, 4):  # an entire record, or the last part of one
            yield record
            record = b""


def test_wandb(run, curve):
    from wandb.proto.wandb_internal_pb2 import Record

    def plain(items):
        return {
            item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items
        }

    logs = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert {log.stem for log in logs} == {f"run-{tracked_id(run, 'wandb')}"}
    records = [Record.FromString(each) for log in logs for each in leveldb_records(log)]
    history = [plain(record.history.item) for record in records]
    curves = [
        {h["step"]: h[key] for h in history if key in h} for key in ("train/loss", "test/loss")
    ]
    assert curves == [curve, score_of(run)]
    settings = plain(item for record in records for item in record.config.update)
    assert settings["model.weight_decay"] == 0.1
    (table,) = run.glob("wandb/offline-run-*/files/media/table/test/*.json")
    assert json.loads(table.read_bytes())["data"][0][:2] == [QUESTION, "rain"]


def test_swanlab(run, curve):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record

    logs = sorted(run.glob("swanlab/run-*/*.swanlab"))
    assert {log.stem for log in logs} == {f"run-{tracked_id(run, 'swanlab')}"}
    scalars = [Record.FromString(each).scalar for log in logs for each in leveldb_records(log)]
    curves = [
        {scalar.step: scalar.value.number for scalar in scalars if scalar.key == key}
        for key in ("train/loss", "test/loss")
    ]
    assert curves == [curve, score_of(run)]
    settings = yaml.safe_load((logs[1].parent / "files/config.yaml").read_bytes())
    assert settings["model.weight_decay"]["value"] == 0.1
    assert any(QUESTION in text.read_text() for text in run.glob("swanlab/run-*/media/text/*"))


@pytest.mark.parametrize(
    ("logger", "words"),
    [
        ("wandb", "pip install 'lit_sft[wandb]'"),
        ("swanlab,csv", "pip install 'lit_sft[swanlab]'"),
        ("WandB", "Did you mean wandb?"),
        ("lightning.pytorch.loggers.WandbLogger", "pip install"),
    ],
)
def test_a_logger_that_cannot_be_had(cli, job, logger, words):
    missing = RequirementCache("not_wandb>=1")
    with (
        patch.dict(sys.modules, wandb=None, swanlab=None),
        patch("lightning.pytorch.loggers.wandb._WANDB_AVAILABLE", missing),
    ):
        message = cli.refuses("fit", *job(), "--trainer.logger", logger)
    assert words in message
    assert len(message) < 300


def test_the_learning_rate_finder_is_refused(python):
    with pytest.raises(UserError, match="Use `lit_sft tune`"):
        python.ours(callbacks=LearningRateFinder())

"""What a run shows of itself: in a terminal, in a pipe, at its end and in TensorBoard."""

import io
import re

import pytest
from lightning.pytorch.callbacks import LambdaCallback
from rich.console import Console
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins import base_plugin
from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

from lit_sft.training import trainer_options
from lit_sft.training.callbacks import display, progress


@pytest.fixture
def screens(monkeypatch):
    """A callback, and what the foot of a terminal has shown whenever a batch began."""
    terminal = Console(file=io.StringIO(), force_terminal=True, force_interactive=True)
    monkeypatch.setattr(display, "out", terminal)
    monkeypatch.setattr(trainer_options, "out", terminal)
    seen = []

    def look(trainer, *_, **__):
        plain = Console(file=io.StringIO(), width=80)
        plain.print(trainer.progress_bar_callback._live.get_renderable())
        seen.append(" ".join(re.sub("[━╸╺]", "", plain.file.getvalue()).split()))

    return LambdaCallback(on_train_batch_start=look, on_validation_epoch_end=look), seen


def test_the_bar_counts_the_entire_run(python, screens, monkeypatch):
    """Each step and each validation takes a minute."""
    monkeypatch.setattr(progress.Progress, "_lap", lambda _: 60)
    look, seen = screens
    trainer, _ = python.fit(max_epochs=None, max_steps=7, callbacks=look)
    assert seen[0] == "step 0/7 epoch 1/3"
    figures = r"loss \d\.\d{4} lr 2\.00e-03 \d+ tokens/s \d+\.\d GB"
    assert re.fullmatch(f"step 1/7 epoch 1/3 0:06:00 left {figures}", seen[1])
    assert seen[3].endswith("val 2/2 0:00:00 left")
    assert seen[5].startswith("step 4/7 epoch 2/3 0:05:00 left")  # validating at steps 6 and 7
    assert trainer.progress_bar_callback._live is None


def test_a_run_without_an_end_has_no_total(python, screens):
    look, seen = screens
    stop = LambdaCallback(on_train_batch_end=lambda t, *_: setattr(t, "should_stop", len(seen) > 1))
    python.fit(module=python.module(lr_schedule="constant"), max_epochs=-1, callbacks=[look, stop])
    assert seen[1].startswith("step 1 epoch 1 loss")


def test_piped_lines_and_the_closing_table(cli, job):
    result = cli(
        "fit", *job(), "--run=a run", "--checkpoint.monitor=val/loss", "--checkpoint.mode=max"
    )
    clock = r"(?m)^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
    assert re.search(rf"{clock}  step 5/6  loss .* GB  epoch 2/2  0:\d\d:\d\d left$", result.err)
    losses = re.findall(rf"{clock}  step [036]  val loss (\S+)", result.err)
    assert len(set(losses)) == 3
    assert re.search(r"before +step 3 \(best\) +step 6 \(last\)", result.out)
    assert re.search(rf"val/loss +{' +'.join(losses)}", result.out)
    assert re.search(r"val/cut_off +2 +2\s+val/also_in_train +0 +0", result.out)
    assert "lit_sft test --run 'a run' --ckpt_path best" in result.out
    results = cli.json("a run/train_results.json")
    assert result.out.endswith(results["outcome"]["message"] + "\n")
    assert results["outcome"]["message"] not in result.err
    stored = results["val_loss_before"], results["best_scores"]["val/loss"], results["val/loss"]
    assert [f"{loss:.4f}" for loss in stored] == losses


def test_the_hparams_tab_tells_runs_apart(python):
    python.fit(run="logs/slow", max_epochs=1)
    fast = python.module(learning_rate=0.01, metrics="exact-match")
    trainer, _ = python.fit(run="logs/fast", module=fast, max_epochs=1, gradient_clip_val=2.0)
    trainer.test(fast, python.data(), verbose=False)

    # What TensorBoard's own server does for the tab
    runs = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory("logs").Reload()
    provider = data_provider.MultiplexerDataProvider(runs, "logs")
    backend = backend_context.Context(base_plugin.TBContext(data_provider=provider))
    request = api_pb2.ListSessionGroupsRequest(
        slice_size=9, allowed_statuses=api_pb2.Status.values()
    )
    groups = (
        list_session_groups.Handler(RequestContext(), backend, "", request).run().session_groups
    )

    keys = ("model.learning_rate", "trainer.gradient_clip_val")
    settings = {group.name: [group.hparams[key].number_value for key in keys] for group in groups}
    assert settings == {"logs/slow": [0.002, 1], "logs/fast": [0.01, 2]}
    scores = {group.name: {value.name.tag for value in group.metric_values} for group in groups}
    assert {"val/rouge-l", "val/exact-match", "test/loss"} < scores["logs/fast"]
    assert "val/rouge-l" in scores["logs/slow"]

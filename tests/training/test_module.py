"""SFTModule from Python, under lit_sft's Trainer and Lightning's own."""

import gc
import json
import shutil
import signal
import weakref
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, Timer
from safetensors.torch import load_file

from lit_sft import Assistant, Generation, Lora, SFTDataModule, SFTModule, UserError
from lit_sft.cli.parser import CLI
from lit_sft.metrics.collection import NAMES
from lit_sft.models import build
from lit_sft.parallel import FSDP
from tests import tiny
from tests.e2e.faults import Strike
from tests.extensions import GRADIENT_HOOKS, Hooks, Smoothed, WithMomentum

BOTH = pytest.mark.parametrize("trainer", ["ours", "lightnings"])


def distance(one, other):
    return tiny.distance(one.state_dict(), other.state_dict())


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("clip", [0, 0.1])
def test_both_trainers_give_the_same_adapter_and_scores(python, precision, clip):
    results = []
    for name in ("ours", "lightnings"):
        module = python.module(optimizer="sgd", learning_rate=0.05)
        trainer, _ = python.fit(name, module, precision=precision, gradient_clip_val=clip)
        assert trainer.gradient_clip_val == clip
        results.append((module, trainer.test(module, python.data(), verbose=False)[0]))
    (ours, our_scores), (theirs, their_scores) = results
    assert distance(ours, theirs) == 0
    assert our_scores == pytest.approx(their_scores)
    assert our_scores.keys() == {f"test/{name}" for name in (*NAMES, "loss")}


@BOTH
def test_fit_test_and_fit_again_on_the_same_objects(python, trainer):
    def module():
        return python.module(optimizer="sgd", learning_rate=0.05, lr_schedule="constant")

    _, unbroken = python.fit(trainer, module())
    own, model, data = getattr(python, trainer)(max_epochs=1), module(), python.data()
    before = own.test(model, data, verbose=False)[0]["test/loss"]
    lm = model.lm
    own.fit(model, data)
    assert own.test(model, data, verbose=False)[0]["test/loss"] < before
    own.fit_loop.max_epochs = 2
    own.fit(model, data)
    model.configure_model()
    assert model.lm is lm  # the weights were loaded once
    assert distance(model, unbroken) == 0


def test_what_was_learned_survives_another_trainer_and_precision(python):
    first, module = python.fit()
    learned, loss = module.state_dict(), first.test(module, python.data())[0]["test/loss"]
    half = python.lightnings(precision="bf16-mixed").test(module, python.data())[0]["test/loss"]
    assert module.lm.dtype == torch.bfloat16
    assert half == pytest.approx(loss, rel=0.01)
    assert tiny.distance(module.state_dict(), learned) == 0
    second, _ = python.fit(module=module)
    assert second.run != first.run
    assert second.test(module, python.data())[0]["test/loss"] < loss


def test_configure_model_needs_no_trainer_and_loads_once(python):
    module = python.module()
    module.configure_model()
    weights = list(module.parameters())
    module.configure_model()
    python.fit(module=module)
    assert all(a is b and not a.is_meta for a, b in zip(weights, module.parameters(), strict=True))
    assert distance(module, python.fit()[1]) == 0


def test_the_command_line_opens_a_run_that_python_made(python, cli):
    trainer, module = python.fit()
    scores = trainer.test(module, python.data())[0]
    predictions = cli.predictions(trainer.run.path / "test")
    assert tiny.distance(cli.adapter(trainer.run.path), module.state_dict()) == 0
    cli("test")
    assert cli.predictions(trainer.run.path / "test") == predictions
    results = cli.json(trainer.run.path / "test/predict_results.json")
    assert scores == pytest.approx({name: results[f"predict_{name[5:]}"] for name in scores})
    line = predictions[0]
    assert Assistant(device="cpu").generate(line["instruction"], line["input"]) == line["predict"]


@BOTH
def test_load_from_checkpoint_gives_the_settings_and_the_adapter(python, trainer):
    module = python.module(Smoothed, smoothing=0.3, lora=Lora(rank=4, targets="all"))
    own, _ = python.fit(trainer, module)
    own.save_checkpoint("weights.ckpt", weights_only=True)
    scores = own.test(module, python.data())
    for path in (own.checkpoint_callback.best_model_path, "weights.ckpt"):
        loaded = Smoothed.load_from_checkpoint(path, learning_rate=1.0)
        assert (loaded.smoothing, loaded.lora, loaded.learning_rate) == (0.3, module.lora, 1.0)
        saved = torch.load(path, weights_only=True)
        assert tiny.distance(loaded.state_dict(), saved["state_dict"]) == 0
        assert all(".lora_" in name for name in saved["state_dict"])
    assert python.ours().test(loaded, python.data()) == scores
    assert type(SFTModule.load_from_checkpoint("weights.ckpt")) is SFTModule
    with pytest.raises(UserError, match="no optimizer state"):
        python.fit(trainer, ckpt_path="weights.ckpt")


def test_a_checkpoint_has_lightnings_keys_and_those_of_version_1(python):
    trainer, _ = python.fit()
    saved = torch.load(trainer.run.last_checkpoint, weights_only=True)
    first = torch.load(tiny.ASSETS / "stored/v1/run/checkpoints/last.ckpt", weights_only=True)
    assert saved.keys() > first.keys() | {"state_dict", "hyper_parameters", "loops", "epoch"}
    for key in ("adapter", "optimizer", "schedule", "identity", "callbacks"):
        assert saved[key].keys() >= first[key].keys()
    assert saved["global_step"] == saved["step"] == 6
    data = SFTDataModule.load_from_checkpoint(trainer.run.last_checkpoint)
    assert (data.global_batch_size, data.sources) == (8, python.data().sources)


@pytest.mark.parametrize("kind", [SFTModule, WithMomentum])
@pytest.mark.parametrize(("first", "second"), [("ours", "lightnings"), ("lightnings", "ours")])
def test_either_trainer_resumes_the_others_checkpoint_at_any_step(python, first, second, kind):
    every_step = ModelCheckpoint("all", "{step}", every_n_train_steps=1, save_top_k=-1)
    _, unbroken = python.fit(first, python.module(kind, lora=Lora(rank=4)), callbacks=every_step)
    for step in (2, 3, 4):  # of three in an epoch
        # It is not told the rank, which the checkpoint knows.
        trainer, resumed = python.fit(second, python.module(kind), f"all/step={step}.ckpt")
        assert trainer.global_step == 6
        assert distance(resumed, unbroken) == 0


@BOTH
def test_optimizer_state_that_a_checkpoint_cannot_hold_is_refused_at_once(python, trainer):
    class Counting(torch.optim.SGD):
        def step(self, closure=None):
            self.state[self.param_groups[0]["params"][0]]["calls"] = 1
            return super().step(closure)

    class WithCounting(SFTModule):
        def configure_optimizers(self):
            return Counting(self.lm.trainable.values(), 0.05)

    own = getattr(python, trainer)()
    with pytest.raises(UserError, match="Counting keeps its calls as int"):
        own.fit(python.module(WithCounting), python.data())
    assert own.global_step == 1


@BOTH
def test_a_checkpoint_of_another_job_is_refused(python, trainer):
    path = python.fit()[0].run.last_checkpoint
    with pytest.raises(UserError, match=r"data\.global_batch_size was 8, and is 4"):
        getattr(python, trainer)().fit(
            python.module(), python.data(global_batch_size=4), ckpt_path=path
        )


def test_a_subclass_trains_on_its_own_loss(python):
    plain = {"optimizer": "sgd", "learning_rate": 0.5, "lora": Lora(dropout=0)}
    module = python.module(Smoothed, smoothing=0.3, **plain)
    module.configure_model()
    lm = tiny.load(python.name, start=module.learner.snapshot())
    python.ours(max_steps=1, gradient_clip_val=0).fit(module, python.data(global_batch_size=19))

    chat_format = tiny.chat_format(python.name)
    samples = [tiny.encode(chat_format, row) for row in tiny.records(19)]
    logits = torch.cat([lm.model(torch.tensor([s.ids[:-1]])).logits[0] for s in samples])
    labels = torch.tensor([label for s in samples for label in s.labels[1:]])
    torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.3).backward()
    torch.optim.SGD(lm.trainable.values(), 0.5).step()
    assert tiny.distance(lm.trainable, module.state_dict()) < 1e-6


@BOTH
def test_the_hooks_fire_and_see_the_gradients(python, trainer):
    norms = []

    def note(own, module, optimizer):
        gradients = [parameter.grad for parameter in module.lm.trainable.values()]
        norms.append(float(torch.nn.utils.get_total_norm(gradients)))

    callbacks = [Hooks(), LambdaCallback(on_before_optimizer_step=note)]
    own, _ = python.fit(trainer, callbacks=callbacks, gradient_clip_val=0.1)
    calls = callbacks[0].calls
    assert [calls[hook] for hook in GRADIENT_HOOKS] == [20, 20, 6]
    assert norms == pytest.approx([0.1] * 6, rel=1e-4)
    assert calls["on_save_checkpoint"] > 0
    python.fit(trainer, ckpt_path=own.checkpoint_callback.best_model_path, callbacks=callbacks[:1])
    assert calls["on_load_checkpoint"] == 1


@BOTH
def test_the_model_is_in_train_mode_in_fit_also_after_validation(python, trainer):
    modes = {}

    def note(stage):
        def look(own, module, *_):
            modes[stage, own.global_step] = {part.training for part in module.lm.modules()}

        return look

    hooks = {f"on_{stage}_batch_start": note(stage) for stage in ("train", "validation", "test")}
    own = getattr(python, trainer)(callbacks=LambdaCallback(**hooks), num_sanity_val_steps=0)
    module = python.module()
    own.test(module, python.data())
    own.fit(module, python.data())
    evaluating = {key: {False} for key in [("test", 0), ("validation", 3), ("validation", 6)]}
    assert modes == evaluating | {("train", step): {True} for step in range(6)}


def test_save_adapter_writes_what_a_run_does(python):
    trainer, _ = python.fit()
    python.fit("lightnings")[1].save_adapter("adapter")
    folders = (Path("adapter"), trainer.run.adapter_dir)
    assert tiny.distance(*(load_file(f / "adapter_model.safetensors") for f in folders)) == 0
    ours, theirs = (json.loads((f / "adapter_config.json").read_bytes()) for f in folders)
    assert ours == theirs
    assert len({(folder / "adapter_model.safetensors").read_bytes() for folder in folders}) == 1


def test_paths_and_lightnings_seed_are_taken(python, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")  # as seed_everything does
    data = SFTDataModule(Path(python.name), train=[Path(python.files["train"])], val_size=0)
    trainer = python.ours(max_steps=1, default_root_dir=Path("here"))
    trainer.fit(SFTModule(Path(python.name)), data)
    assert trainer.run.path == Path("here/logs/13b/version_0")
    assert trainer.run.config()["seed_everything"] == 7
    assert trainer.checkpoint_callback.best_model_path.endswith("last.ckpt")  # none was validated


@BOTH
@pytest.mark.parametrize(
    ("model", "data", "words"),
    [
        ({"lora": Lora(targets="q_proj")}, {}, "not a linear layer"),
        ({}, {"train": "nowhere.json"}, "does not exist"),
    ],
)
def test_mistakes_are_found_before_the_weights_are_missed(python, trainer, model, data, words):
    python.name = shutil.copytree(python.name, "bare", ignore=shutil.ignore_patterns("*.bin*"))
    own = getattr(python, trainer)()
    with pytest.raises(UserError, match=words):
        own.fit(python.module(**model), python.data(**data))
    assert own.gradient_clip_val == 1.0
    assert not Path("logs").exists()


class Averaged(SFTModule):
    def compute_loss(self, answers):
        return answers.cross_entropy().mean()


class WithHead(SFTModule):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.extra = torch.nn.Linear(2, 2)


class OnPlateau(SFTModule):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.lm.trainable.values(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)]


class WithoutSetup(SFTModule):
    def setup(self, stage):
        pass


class WithoutCallbacks(SFTModule):
    def configure_callbacks(self):
        return []


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (Averaged, "one loss for each"),
        (WithHead, r"would not be trained: extra\.weight"),
        (OnPlateau, "ReduceLROnPlateau cannot be used"),
        (WithoutSetup, r"super\(\)\.setup"),
        (WithoutCallbacks, r"super\(\)\.configure_callbacks"),
    ],
)
def test_a_subclass_that_would_train_wrongly_is_refused(python, kind, words):
    with pytest.raises(UserError, match=words):
        python.fit("lightnings", python.module(kind), gradient_clip_val=None)


def test_a_packs_graph_is_freed_before_the_next_pack_runs(python):
    module, losses, still_held = python.module(), [], []

    def look(_module, _pack, loss):
        still_held.extend(earlier() is not None for earlier in losses)
        losses.append(weakref.ref(loss))

    module.register_forward_hook(look)
    python.ours(max_steps=1).fit(module, python.data(micro_batch_size=1))
    assert still_held
    assert not any(still_held)


def test_a_trainer_does_not_mix_up_runs(python):
    trainer, _ = python.fit()
    with pytest.raises(UserError, match="has trained another module"):
        trainer.fit(python.module(), python.data())
    with pytest.raises(UserError, match=r"Trainer\(run=...\)"):
        python.fit(ckpt_path="last")
    with pytest.raises(UserError, match="already holds results"):
        python.fit(run=trainer.run.path)


def test_ctrl_c_saves_says_how_to_go_on_and_gives_the_handlers_back(python):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    ctrl_c = Strike("on_validation_batch_start", step=3, name="SIGINT")
    with pytest.raises(UserError, match=r"""Trainer\(run='run', ...\).fit\(.*ckpt_path="last"\)"""):
        python.fit(run="run", callbacks=ctrl_c)
    _, resumed = python.fit(run="run", ckpt_path="last")
    assert distance(resumed, python.fit()[1]) == 0
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]


@BOTH
def test_predict_returns_the_predictions_and_a_callback_can_log_by_batch(python, trainer):
    def log_lengths(own, module, predictions, *_):
        module.log("val/tokens", float(sum(p.tokens for p in predictions)), reduce_fx="sum")

    own = getattr(python, trainer)(callbacks=LambdaCallback(on_validation_batch_end=log_lengths))
    module, data = python.module(), python.data(predict=python.files["val"])
    predictions = [p for batch in own.predict(module, data) for p in batch]
    assert sorted(p.index for p in predictions) == [0, 1]
    assert own.validate(module, data)[0]["val/tokens"] == sum(p.tokens for p in predictions)


def test_a_step_that_leaves_out_batches_loses_no_record_silently(python):
    class Impatient(SFTModule):
        def test_step(self, batch, batch_idx):
            return super().test_step(batch) if batch_idx == 0 else []

    with pytest.raises(UserError, match="has left out a batch"):
        python.ours().test(python.module(Impatient), python.data())


def test_a_readme_of_the_users_stays_beside_a_saved_adapter(python):
    _, module = python.fit(max_steps=1)
    module.save_adapter("adapter")
    card = Path("adapter/README.md")
    assert "step: 1" in card.read_text()
    card.write_text("Mine.")
    module.save_adapter("adapter")
    assert card.read_text() == "Mine."


def test_other_mistakes_in_python_are_named(python, models):
    with pytest.raises(UserError, match="one of adamw, sgd"):
        python.module(optimizer="adam")
    with pytest.raises(UserError, match="needs an SFTDataModule"):
        python.ours().fit(python.module())
    other = SFTDataModule(models["llama"], train=python.files["train"], max_length=96)
    with pytest.raises(UserError, match="tokenizer or chat template differs"):
        python.ours().fit(python.module(), other)
    with pytest.raises(UserError, match="bf16-mixed"):
        python.fit("lightnings", precision="bf16-true")
    with pytest.raises(UserError, match="runs an SFTModule, not a Linear"):
        python.ours().fit(torch.nn.Linear(1, 1), python.data())
    with pytest.raises(UserError, match="has learned nothing yet"):
        python.module().save_adapter("adapter")


@pytest.mark.parametrize("strategy", ["deepspeed_stage_2", FSDP], ids=["deepspeed", "our-fsdp"])
def test_lightnings_trainer_with_another_strategy_says_to_use_ours(python, strategy, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")  # so that Lightning leaves the environment alone
    strategy = strategy if isinstance(strategy, str) else strategy()
    with pytest.raises(UserError, match=r"Use lit_sft\.Trainer"):
        python.fit("lightnings", strategy=strategy, devices=1)


def test_a_time_limit_from_python_holds_for_a_resume_by_the_command(python):
    python.fit(run="run", max_epochs=1, max_time=timedelta(hours=2))
    trainer = CLI("fit", ["--run=run", "--ckpt_path=last"]).trainer
    assert trainer.callback(Timer).time_remaining() == 7200


def test_a_subclass_may_change_a_setting_in_a_hook_and_use_common_attribute_names(python):
    class Late(SFTModule):
        def configure_optimizers(self):
            self.learning_rate = 0.125
            self.weights = self.choices = self.plan = self.result = self.evaluator = "mine"
            return super().configure_optimizers()

        def on_test_start(self):
            self.generation = Generation(max_new_tokens=1)

    trainer, module = python.fit(module=python.module(Late), max_steps=1)
    assert trainer.callback_metrics["train/learning_rate"] == 0.125
    trainer.test(module, python.data())
    results = json.loads((trainer.run.path / "test/predict_results.json").read_bytes())
    assert (results["generation"]["max_new_tokens"], results["predict_cut_off"]) == (1, 7)


def test_configure_model_sees_the_model_that_a_checkpoint_has_made_necessary(python):
    class Patching(SFTModule):
        def configure_model(self):
            super().configure_model()
            self.lm.is_patched = True

    path = python.fit(module=python.module(lora=Lora(rank=2)), max_steps=1)[0].run.last_checkpoint
    assert python.fit("lightnings", python.module(Patching), path, max_steps=2)[1].lm.is_patched


def test_a_refused_resume_leaves_the_run_alone_even_without_prepare_data(python):
    class Unchecked(SFTModule):
        def prepare_data(self):
            pass

    run = python.fit(run="run", max_steps=1)[0].run
    config = run.config_file.read_bytes()
    with pytest.raises(UserError, match="belongs to another job"):
        data = python.data(global_batch_size=4)
        python.ours(run="run").fit(python.module(Unchecked), data, ckpt_path="last")
    assert run.config_file.read_bytes() == config
    assert run.results_file.exists()


def test_a_datamodule_keeps_no_earlier_model_alive_while_the_next_one_loads(python, monkeypatch):
    data, first, alive = python.data(), python.module(), []
    python.ours(max_steps=1).fit(first, data)
    earlier, load_model = weakref.ref(first.lm), build.load_model
    del first

    def looking(*arguments):
        gc.collect()
        alive.append(earlier() is not None)
        load_model(*arguments)

    monkeypatch.setattr(build, "load_model", looking)
    python.ours(max_steps=1).fit(python.module(), data)
    assert alive == [False]

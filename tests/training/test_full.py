"""A full run in one process: what it learns, what it stores, and what opens it."""

import json
import os
import shutil
import zipfile
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO
from safetensors.torch import load_file
from transformers import AutoTokenizer

from lit_sft import Assistant, Lora, RunCheckpoint, SFTDataModule, SFTModule, UserError
from lit_sft.cli.export import export
from lit_sft.storage.checkpoint import Checkpoint
from tests import plain_loop, tiny
from tests.e2e.faults import Stop
from tests.extensions import Smoothed
from tests.plain_loop import pretrained, weights
from tests.training.test_damage import flipped, refusals

SGD = {"optimizer": "sgd", "learning_rate": 0.05, "lr_schedule": "constant"}


def full(python, kind=SFTModule, **options):
    return python.module(kind, finetuning="full", **options)


def fit_on_all_records(python, module, steps, clip=0):
    """Returns the run's weights, and the samples that each step had."""
    trainer = python.ours(max_epochs=steps, gradient_clip_val=clip, limit_val_batches=0)
    trainer.fit(module, python.data(global_batch_size=19))
    chat_format = tiny.chat_format(python.name)
    return weights(trainer.run.model_dir), [
        tiny.encode(chat_format, row) for row in tiny.records(19)
    ]


@pytest.mark.parametrize("model", ["7b", "13b", "tied", "qwen3", "gpt2", "gemma2"])
def test_sgd_equals_a_plain_loop_over_transformers(python, models, model):
    python.name = models.get(model) or tiny.other(model, Path(model))
    ours, samples = fit_on_all_records(python, full(python, **SGD), steps=3)
    plain = pretrained(python.name)
    theirs = plain_loop.train(plain, torch.optim.SGD(plain.parameters(), 0.05), samples, steps=3)
    assert tiny.distance(theirs, dict(pretrained(python.name).named_parameters())) > 1e-2
    assert tiny.distance(ours, theirs) < 1e-5


def test_norms_and_biases_get_no_weight_decay(python, models):
    python.name = models["qwen3"]
    ours, samples = fit_on_all_records(python, full(python, **SGD, weight_decay=1), 2, clip=0.5)
    plain = pretrained(python.name)
    groups = [
        {"params": [p for p in plain.parameters() if p.dim() == 2], "weight_decay": 1},
        {"params": [p for p in plain.parameters() if p.dim() == 1]},
    ]
    theirs = plain_loop.train(plain, torch.optim.SGD(groups, 0.05), samples, 2, clip=0.5)
    assert tiny.distance(ours, theirs) < 1e-5


def test_the_head_learns_from_a_loss_that_weighs_tokens_and_from_several_chunks(
    python, monkeypatch
):
    class ByCrossEntropy(SFTModule):
        def compute_loss(self, answers):
            return answers.cross_entropy() * (answers.targets % 3)

    class ByLogits(SFTModule):
        def compute_loss(self, answers):
            losses = torch.nn.functional.cross_entropy(
                answers.logits(), answers.targets, reduction="none"
            )
            return losses * (answers.targets % 3)

    monkeypatch.setattr("lit_sft.models.nn.head.CHUNK_LOGITS", 4 * tiny.VOCABULARY)
    one, other = (
        fit_on_all_records(python, full(python, kind, **SGD), steps=1)[0]
        for kind in (ByCrossEntropy, ByLogits)
    )
    assert tiny.distance(one, other) < 1e-6


@pytest.mark.parametrize(
    ("patterns", "frozen"),
    [
        ("lm_head", {"model.embed_tokens.weight"}),  # which is tied to it
        (["model.norm.", "layers.-1.mlp.up_proj"], {"model.norm.weight", "2.mlp.up_proj.weight"}),
        (["layers.[01].*.o_proj"], {"0.self_attn.o_proj.weight", "1.self_attn.o_proj.weight"}),
        (["*_layernorm", "!layers.[12]", "!input_*"], {"0.post_attention_layernorm.weight"}),
    ],
)
def test_freeze_patterns(models, patterns, frozen):
    lm = tiny.empty_model(SFTModule(models["tied"], finetuning="full", freeze=patterns))
    names = lm.loader.shapes.keys() - lm.trainable.keys()
    assert {name.removeprefix("model.layers.") for name in names} == frozen


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"quantization": "nf4"}, "model.quantization keeps weights in four bits"),
        ({"adapter": "old"}, "no use for model.adapter"),
        ({"lora": Lora(modules_to_save="lm_head")}, "model.lora.modules_to_save is for LoRA"),
        ({"freeze": "layer"}, "'layer', which matches no weight. Did you mean layers"),
        ({"freeze": "layers.2"}, "matches no weight"),
        ({"freeze": "*"}, "leaves nothing to train"),
        ({"freeze": "lm_head", "new_tokens": ["<a>"]}, "rows of model.new_tokens could not train"),
        ({"finetuning": "lora", "freeze": "lm_head"}, "model.freeze is for a full run"),
        ({"finetuning": "all"}, "one of lora, full"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(python, options, words):
    with pytest.raises(UserError, match=words):
        python.fit(module=python.module(**{"finetuning": "full"} | options))
    assert not Path("logs").exists()


def test_a_z_loss_is_refused_and_lora_says_that_it_leaves_it_out(python, logged):
    python.name = shutil.copytree(python.name, "with-z-loss")
    path = Path("with-z-loss/config.json")
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"z_loss_weight": 2e-4}))
    with pytest.raises(UserError, match=r"z_loss_weight to 0\.0002"):
        python.fit(module=full(python))
    tiny.empty_model(python.module())
    assert "z_loss_weight" in logged.text


def test_experts_that_transformers_converts_keep_fp32(python):
    python.name = tiny.other(
        "mixtral", Path("experts"), num_local_experts=2, output_router_logits=True
    )
    module = full(python, learning_rate=0, freeze="layers.0")
    python.fit(module=module, precision="bf16-mixed", max_epochs=None, max_steps=1, run="run")
    assert (
        tiny.distance(pretrained("run/model").state_dict(), pretrained("experts").state_dict()) == 0
    )


def test_a_users_own_model_folder_and_checkpoint_plugin_are_refused(python):
    python.name = shutil.copytree(python.name, "run/model")
    with pytest.raises(UserError, match="would replace the model in run/model"):
        python.fit(module=full(python), run="run")
    module = full(python)
    module.configure_model()
    with pytest.raises(UserError, match="holds the base model"):
        module.save_model("run/model")
    with pytest.raises(UserError, match="AsyncCheckpointIO cannot write a full run"):
        python.fit(module=full(python), plugins=AsyncCheckpointIO())


@pytest.mark.parametrize("model", ["13b", "tied"])
def test_transformers_test_assistant_and_export_open_a_run(python, models, cli, model):
    python.name = models[model]
    trainer, module = python.fit(module=full(python, freeze="layers.0"), run="run")
    scores = trainer.test(module, python.data())[0]
    predictions = cli.predictions("run/test")
    assert not trainer.run.adapter_dir.exists()

    loaded = pretrained("run/model")
    assert loaded.state_dict().keys() == pretrained(python.name).state_dict().keys()
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == (model == "tied")
    chat_format = tiny.chat_format("run/model")
    loss = plain_loop.mean_loss(loaded, [tiny.encode(chat_format, row) for row in predictions])
    assert loss.item() == pytest.approx(scores["test/loss"], abs=1e-5)

    for choice in ((), ("--ckpt_path=last",)):
        shutil.rmtree("run/test")
        cli("test", "--run=run", *choice)
        assert cli.predictions("run/test") == predictions
    line = predictions[0]
    assert Assistant("run").generate(line["instruction"], line["input"]) == line["predict"]
    export(out="out", run="run", dtype="float32")
    assert tiny.distance(weights(Path("out")), weights(trainer.run.model_dir)) == 0
    assert "rouge-l" in Path("out/README.md").read_text()
    cli("test", "--run=run", "--base")
    assert cli.json("run/test-base/predict_results.json")["predict_loss"] > scores["test/loss"]


def test_a_model_that_is_only_evaluated_holds_no_fp32_masters(python):
    trainer, module = python.fit(module=full(python))
    loaded = SFTModule.load_from_checkpoint(trainer.run.last_checkpoint)
    data = SFTDataModule.load_from_checkpoint(trainer.run.last_checkpoint)
    python.ours(precision="bf16-mixed").test(loaded, data)
    assert {parameter.dtype for parameter in loaded.parameters()} == {torch.bfloat16}
    assert tiny.distance(loaded.state_dict(), module.state_dict()) == 0
    for own in (module, loaded):
        python.fit(module=own, max_epochs=1)
    assert tiny.distance(loaded.state_dict(), module.state_dict()) == 0


@pytest.mark.parametrize(("first", "second"), [("ours", "lightnings"), ("lightnings", "ours")])
def test_either_trainer_resumes_the_others_checkpoint(python, first, second):
    every_step = ModelCheckpoint("all", "{step}", every_n_train_steps=2, save_top_k=-1)
    _, unbroken = python.fit(first, full(python, Smoothed), callbacks=every_step)
    _, resumed = python.fit(second, full(python, Smoothed), "all/step=4.ckpt")
    assert tiny.distance(resumed.state_dict(), unbroken.state_dict()) == 0
    resumed.save_model("saved")
    assert tiny.distance(weights(Path("saved")), unbroken.state_dict()) == 0
    fresh = full(python)
    fresh.load_state_dict(unbroken.state_dict())
    fresh.configure_model()
    assert tiny.distance(fresh.state_dict(), unbroken.state_dict()) == 0


def test_a_resume_that_would_train_other_weights_is_refused(python):
    path = python.fit(module=full(python, freeze="lm_head"), max_steps=1)[0].run.last_checkpoint
    for module in (full(python), full(python, freeze="embed_tokens")):
        with pytest.raises(UserError, match=r"model\.freeze"):
            python.fit(module=module, ckpt_path=path)
    with pytest.raises(UserError, match=r"model\.finetuning is full"):
        python.fit(ckpt_path=path)


class Remembering(Callback):
    STATE = {1: (2.5, float("inf")), "1": {None, "雨"}, "__kind__": [torch.arange(3).byte()]}  # noqa: RUF012

    def state_dict(self):
        return self.STATE

    def load_state_dict(self, state):
        self.loaded = state


def test_a_checkpoint_is_a_safetensors_file_that_keeps_a_callbacks_state(python):
    trainer, module = python.fit(module=full(python), callbacks=Remembering(), max_steps=2)
    assert not zipfile.is_zipfile(trainer.run.last_checkpoint)
    stored, state = load_file(trainer.run.last_checkpoint), module.state_dict()
    assert tiny.distance({n: stored[f"model/tensors/{n}"] for n in state}, state) == 0
    size = sum(tensor.nbytes for tensor in state.values())
    assert trainer.run.last_checkpoint.stat().st_size < 3 * size + 30_000

    callback = Remembering()
    python.fit(module=full(python), callbacks=callback, ckpt_path=trainer.run.last_checkpoint)
    assert callback.loaded.pop("__kind__")[0].tolist() == [0, 1, 2]
    assert callback.loaded == {1: (2.5, float("inf")), "1": {None, "雨"}}
    callback.STATE = {"path": Path()}
    with pytest.raises(UserError, match="would hold a PosixPath, at callbacks/Remembering/path"):
        python.fit(module=full(python), callbacks=callback, max_steps=1)


def test_a_checkpoint_has_what_a_subclass_adds_to_its_state_dict(python):
    class Marked(SFTModule):
        def state_dict(self, *args, **kwargs):
            return super().state_dict(*args, **kwargs) | {"mark": torch.tensor(7)}

    run = python.fit(module=full(python, Marked), max_steps=1)[0].run
    assert load_file(run.last_checkpoint)["state_dict/mark"] == 7


def test_each_step_is_written_and_stored_once(python):
    class Counting(Callback):
        saves = 0

        def on_save_checkpoint(self, *_):
            self.saves += 1

    counting, best = Counting(), RunCheckpoint(monitor="val/loss")
    trainer, _ = python.fit(module=full(python), callbacks=[counting, best])
    inodes = {path.stem: path.stat().st_ino for path in trainer.run.checkpoints.iterdir()}
    assert inodes["last"] == inodes["best"] == inodes["step-00000006"] != inodes["step-00000003"]
    assert (len(inodes), counting.saves) == (4, 2)


def test_a_file_system_without_hard_links_gets_copies(python, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    run = python.fit(module=full(python), max_steps=1)[0].run
    assert run.last_checkpoint.read_bytes() == run.best_checkpoint.read_bytes()


def test_a_resume_keeps_the_scores_and_the_best_checkpoint(python):
    def fit(*callbacks, **options):
        worst = RunCheckpoint(monitor="val/loss", mode="max")
        module = full(python)
        return python.fit(module=module, callbacks=[worst, *callbacks], max_epochs=3, **options)[0]

    unbroken = fit()
    stopped = fit(Stop(6), run="run")
    for trainer in (fit(ckpt_path=stopped.run.last_checkpoint), fit(run="run", ckpt_path="last")):
        assert trainer.callback(RunCheckpoint).scores == unbroken.callback(RunCheckpoint).scores
        assert Checkpoint.load(trainer.run.best_checkpoint).step == 3


def test_a_resume_keeps_a_best_step_that_was_validated_off_the_schedule(python):
    def fit(**options):
        worst = RunCheckpoint(monitor="val/loss", mode="max", save_top_k=0)
        return python.fit(module=full(python), callbacks=worst, run="run", **options)[0]

    fit(max_steps=2)
    trainer = fit(ckpt_path="last")
    assert list(trainer.callback(RunCheckpoint).scores) == [2, 3, 6]
    assert Checkpoint.load(trainer.run.best_checkpoint).step == 2
    assert {path.stem for path in trainer.run.checkpoints.iterdir()} == {"best", "last"}


def test_a_disk_that_is_too_small_is_said_before_training(python, monkeypatch, logged):
    run = python.fit(module=full(python), max_epochs=3)[0].run
    files = [*run.checkpoints.glob("step*"), run.model_dir / "model.safetensors"]
    kept = sum(path.stat().st_size for path in files)
    for free, warns in ((1.01 * kept, False), (0.95 * kept, True)):
        monkeypatch.setattr(shutil, "disk_usage", lambda _, f=free: namedtuple("Usage", "free")(f))
        python.fit(module=full(python), max_epochs=3, callbacks=Stop(1))
        assert ("this run will keep up to" in logged.text) == warns
    assert "3 checkpoint(s)" in logged.text


@pytest.mark.parametrize("name", ["checkpoints/last.ckpt", "model/model.safetensors"])
def test_damage_is_refused(python, name):
    run = python.fit(module=full(python), run="run", max_steps=1)[0].run

    def opened():
        trained = run.read_weights("last" if name.endswith("ckpt") else None)
        return trained.provenance, [trained.tensors[n].sum().item() for n in trained.tensors]

    assert refusals(run.path / name, opened, 60) > 30


def test_a_damaged_moment_names_the_last_intact_checkpoint(python):
    run = python.fit(module=full(python), run="run")[0].run
    content = run.last_checkpoint.read_bytes()
    run.last_checkpoint.write_bytes(flipped(content, 8 * len(content) - 1))
    with pytest.raises(UserError, match=r"(?s)last\.ckpt is damaged.*step-00000003\.ckpt"):
        python.fit(module=full(python), run="run", ckpt_path="last")
    python.fit(module=full(python), run="run", ckpt_path=run.checkpoints / "step-00000003.ckpt")
    assert Checkpoint.load(run.last_checkpoint).step == 6


def test_a_checkpoint_that_is_replaced_before_it_is_read(python):
    trainer, module = python.fit(module=full(python), max_epochs=1)
    loaded = SFTModule.load_from_checkpoint(trainer.run.last_checkpoint)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, python.data())
    with pytest.raises(UserError, match="has been replaced or removed since it was opened"):
        loaded.configure_model()


@pytest.mark.parametrize("model", ["7b", "tied"])
def test_new_tokens_in_a_full_run(python, models, model):
    python.name = models[model]
    python.files = python.files | {"train": tiny.write(Path("new.json"), tiny.with_new_tokens(19))}
    python.fit(module=full(python, new_tokens=tiny.NEW_TOKENS), run="run")
    tokenizer, loaded = AutoTokenizer.from_pretrained("run/model"), pretrained("run/model")
    ids = tokenizer.convert_tokens_to_ids(tiny.NEW_TOKENS)
    assert ids == [len(tokenizer) - 2, len(tokenizer) - 1]
    assert loaded.config.vocab_size == max(len(tokenizer), tiny.VOCABULARY)
    for weight in (loaded.lm_head.weight, loaded.model.embed_tokens.weight):
        assert (weight[ids[0]] - weight[ids[1]]).abs().max() > 1e-3
    samples = [tiny.encode(tiny.chat_format("run/model"), row) for row in tiny.with_new_tokens(19)]
    loss = python.ours(run="run").test(
        full(python), python.data(test="new.json"), ckpt_path="last"
    )[0]["test/loss"]
    assert plain_loop.mean_loss(loaded, samples).item() == pytest.approx(loss, abs=1e-5)

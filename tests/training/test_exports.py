"""What an export and a saved adapter keep of a run."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoTokenizer

from lit_sft import Lora, RunCheckpoint, SFTModule, UserError
from lit_sft.cli.export import export
from lit_sft.data.chat.template import ChatTemplate
from lit_sft.export import checks
from lit_sft.export.checks import share_kept
from lit_sft.models.chat_format import for_export, without_instruction
from lit_sft.models.precision import dtype_of
from lit_sft.storage.run.settings import RunSettings
from tests import families, tiny
from tests.plain_loop import pretrained, weights
from tests.python_job import PythonJob

QUICK = {"logger": False, "enable_progress_bar": False}


@pytest.fixture(scope="module")
def chat_format(models):
    return tiny.chat_format(models["llama"])


def job_on(model):
    path = tiny.write(Path("rows.json"), tiny.records(2))
    return PythonJob(str(model), {"train": path, "test": path, "val_size": 0})


def change(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_bytes()) | changes))


def in_bf16(kind, scaled=None):
    base = Path(families.make(kind, Path("base").resolve()))
    stored = {name: tensor.bfloat16() for name, tensor in weights(base).items()}
    for name, factor in (scaled or {}).items():
        stored[name] *= factor
    save_file(stored, base / "model.safetensors")
    change(base / "config.json", dtype="bfloat16")
    return base


def fit(model, learning_rate, **options):
    job = job_on(model)
    if "finetuning" not in options:
        options["lora"] = Lora(rank=8, alpha=32, dropout=0, targets="all")
    module = job.module(learning_rate=learning_rate, warmup_steps=0, **options)
    job.fit(module=module, run="run", max_epochs=1, **QUICK)


def dtypes(folder):
    return {tensor.dtype for tensor in weights(Path(folder)).values()}


def reported(folder):
    return int(re.search(r"effect kept: (-?\d+)%", Path(folder, "README.md").read_text())[1]) / 100


def kept_in_transformers(folder, tuned):
    ids = torch.tensor([checks.probe_ids(tiny.chat_format("base"))])
    base, run, exported = (
        model(ids).logits[0].detach().double().log_softmax(-1)
        for model in (pretrained("base"), tuned, pretrained(folder))
    )
    effect, remaining = (x - base - (x - base).mean(-1, keepdim=True) for x in (run, exported))
    return float(torch.linalg.lstsq(effect.reshape(-1, 1), remaining.reshape(-1, 1)).solution)


def test_the_share_kept_ignores_shifts_and_noise_across_the_effect():
    effect, across = torch.tensor([[1.0, -1, 0, 0]]), torch.tensor([[0.0, 0, 9, -9]])
    assert share_kept(effect + 5, 0.25 * effect + across - 3) == pytest.approx(0.25)
    assert share_kept(torch.zeros(1, 4), across) == 1


@pytest.mark.parametrize(
    ("learning_rate", "options", "dtype"),
    [
        (3e-3, {}, torch.bfloat16),
        (1e-4, {}, torch.float16),
        (2e-6, {}, torch.float32),
        (3e-4, {"finetuning": "full"}, torch.float16),
    ],
)
def test_the_default_dtype_is_the_first_that_keeps_the_update(
    python, learning_rate, options, dtype
):
    fit(in_bf16("llama"), learning_rate, **options)
    export(out="out", run="run")
    assert dtypes("out") == {dtype}
    assert json.loads(Path("out/config.json").read_bytes())["dtype"] == str(dtype)[6:]
    served_in = RunSettings.read("out", "config.json").precision
    assert dtype_of(served_in or "bf16-mixed", "cuda") == dtype
    if options:
        tuned = pretrained("run/model")
    else:
        tuned = PeftModel.from_pretrained(pretrained("base"), "run/adapter")
    kept = kept_in_transformers("out", tuned)
    assert kept >= 0.9
    assert reported("out") == pytest.approx(kept, abs=0.01)


def test_a_named_dtype_is_used_with_its_figure(python, logged, capsys):
    fit(in_bf16("llama"), 1e-5)
    export(out="out", run="run", dtype="bf16")
    assert dtypes("out") == {torch.bfloat16}
    kept = kept_in_transformers("out", PeftModel.from_pretrained(pretrained("base"), "run/adapter"))
    assert kept < 0.5
    assert reported("out") == pytest.approx(kept, abs=0.01)
    assert re.search(rf"effect kept\W+{reported('out'):.0%}", capsys.readouterr().out)
    assert f"bfloat16 keeps {reported('out'):.0%}" in logged.text


@pytest.mark.parametrize(
    ("kind", "scaled"),
    [
        ("gemma2", None),  # whose published models are known to
        ("llama", {"model.layers.2.mlp.down_proj.weight": 2**15}),  # in its activations
    ],
)
def test_a_model_that_overflows_in_fp16_is_never_exported_so_by_default(
    python, logged, kind, scaled
):
    fit(in_bf16(kind, scaled), 1e-4)
    export(out="out", run="run")
    assert dtypes("out") == {torch.float32}
    assert not re.search(r"\bfloat16", logged.text)


def test_a_better_step_is_shown_beside_the_exported_one(python, capsys):
    worst_is_best = RunCheckpoint(monitor="val/loss", mode="max")
    trainer, _ = python.fit(run="run", callbacks=[worst_is_best], val_check_interval=3, **QUICK)
    losses = [f"{trainer.callback(RunCheckpoint).scores[step]['val/loss']:.4g}" for step in (3, 6)]

    def said(out, **options):
        capsys.readouterr()
        export(out=out, run="run", dtype="float32", **options)
        return capsys.readouterr().out

    assert "Validation" not in said("best", ckpt_path="best")
    finished = said("last")
    Path("run/train_results.json").unlink()
    for text in (finished, said("unfinished")):
        assert re.search(r"step 3 \(best\)\W+step 6 \(exported\)", text)
        assert re.search(rf"val/loss\W+{losses[0]}\W+{losses[1]}", text)
        assert "--ckpt_path best" in text


def test_the_bases_tokenizer_files_are_handed_on_with_the_runs_template(python, models):
    base = Path(tiny.other("gemma2", Path("base").resolve(), vocab_size=330))
    for name in ("tokenizer.json", "chat_template.jinja"):
        (base / name).unlink()
    shutil.copy(f"{models['7b']}/tokenizer.model", base)
    config = {"tokenizer_class": "GemmaTokenizer", "mask_token": None, "pad_token": "<unk>"}
    config |= {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (base / "tokenizer_config.json").write_text(json.dumps(config))
    (base / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    (base / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHATML}))
    job = job_on(base)
    job.ours(run="run", max_epochs=1, **QUICK).fit(job.module(), job.data(chat_template="plain"))
    export(out="out", run="run")

    for name in ("tokenizer.model", "special_tokens_map.json"):
        assert Path("out", name).read_bytes() == (base / name).read_bytes()
    assert not Path("out/tokenizer.json").exists()
    template = {"chat_template": AutoTokenizer.from_pretrained("out").chat_template}
    assert "### Instruction" in template["chat_template"]
    assert json.loads(Path("out/tokenizer_config.json").read_bytes()) == config | template
    assert json.loads(Path("out/chat_template.json").read_bytes()) == template


def test_an_export_that_would_be_prompted_otherwise_is_refused(python, models, monkeypatch):
    fit(models["llama"], 1e-3)
    monkeypatch.setattr(ChatTemplate, "for_export", lambda self, _: f"rain{self.text}")
    with pytest.raises(UserError, match="differently from how it was trained"):
        export(out="out", run="run")
    assert not Path("out").exists()


def test_what_an_adapter_has_learned_of_images_is_not_dropped(python):
    job = job_on(families.make("gemma3", Path("base").resolve()))
    config = LoraConfig(target_modules=["q_proj", "fc1"], init_lora_weights=False)
    get_peft_model(families.pretrained("base"), config).save_pretrained("theirs")
    module = job.module(adapter="theirs")
    job.ours(**QUICK).test(module, job.data(), verbose=False)  # text needs no vision encoder
    with pytest.raises(UserError, match="also trained a vision or audio encoder"):
        module.save_adapter("saved")
    with pytest.raises(UserError, match="also trained a vision or audio encoder"):
        job.fit(module=module, **QUICK)


def test_a_saved_adapter_has_the_prompts_that_it_was_trained_with(python, models):
    job = job_on(models["llama"])
    module = job.module()
    data = job.data(instruction="title", chat_template=tiny.template("trims"))
    job.ours(run="run", max_epochs=1, **QUICK).fit(module, data)
    trained = RunSettings.read("run/adapter", "adapter_config.json")
    assert trained.instruction == "title"
    assert trained.chat_template == Path(tiny.template("trims")).read_text()

    last = "run/checkpoints/last.ckpt"
    cases = [(module, None), (job.module(), last), (job.module(adapter="run/adapter"), None)]
    for number, (each, ckpt_path) in enumerate(cases):
        job.lightnings(**QUICK).test(each, job.data(), ckpt_path=ckpt_path, verbose=False)
        each.save_adapter(f"saved{number}")
        assert RunSettings.read(f"saved{number}", "adapter_config.json") == trained
    SFTModule.load_from_checkpoint(last).save_adapter("loaded")
    assert RunSettings.read("loaded", "adapter_config.json") == trained


def test_a_run_of_an_earlier_release_keeps_the_plain_template_that_it_got(python, models):
    base = Path(shutil.copytree(models["llama"], Path("base").resolve()))
    (base / "chat_template.jinja").unlink()
    job = job_on(base)
    job.ours(run="run", max_epochs=1, **QUICK).fit(job.module(), job.data(rules_version=1))
    (base / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHATML}))
    export(out="out", run="run")
    assert "### Instruction" in AutoTokenizer.from_pretrained("out").chat_template


@given(instruction=st.text(min_size=1) | st.sampled_from(['"\\ %} {{', "a\r\n{#- End -#}"]))
def test_an_exports_template_adds_the_instruction_once_and_lit_sft_reads_it_without(
    chat_format, instruction
):
    template = for_export(chat_format, False, instruction)
    assert without_instruction(template) == chat_format.template.for_export(False)

    def prompt(last, template):
        chat = tiny.say(("user", "rain"), ("assistant", "town"), ("user", last))
        return chat_format.tokenizer.apply_chat_template(
            chat, chat_template=template, tokenize=False
        )

    question = "?" if instruction[0] != "?" else "!"
    trained = prompt(f"{instruction}\n{question}", tiny.CHATML)
    assert prompt(question, template) == prompt(f"{instruction}\n{question}", template) == trained

"""Distillation in this process: which teachers work, and which are refused."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from lit_sft.errors import UserError
from lit_sft.models.nn import head
from lit_sft.objectives import Distill
from lit_sft.objectives.distill import divergence
from lit_sft.storage.run.settings import RunSettings
from lit_sft.training import preflight
from lit_sft.training.callbacks.progress import Progress
from lit_sft.training.job import TrainerSettings
from tests import families, plain_loop, tiny
from tests.cases import spare


@pytest.fixture
def fit(python, models):
    """One step at a rate of 0 on all training records. Returns its loss, and the Trainer."""

    def run(teacher, student=models["llama"], data=None, model=None, run=None, **objective):
        python.name = student
        usual = {"objective": Distill(teacher, **objective), "learning_rate": 0}
        trainer = python.ours(max_steps=1, run=run)
        sizes = {"global_batch_size": 19, "micro_batch_size": 5, "val": None}
        trainer.fit(python.module(**usual | (model or {})), python.data(**sizes | (data or {})))
        return trainer.callback(Progress).losses[0], trainer

    return run


@torch.no_grad()
def forward_kl(teacher, student, trainer, split="train"):
    """By transformers, for each record: the KL at each answer token."""
    models, samples = [plain_loop.pretrained(p) for p in (teacher, student)], []
    records = trainer.lightning_module.job.data.splits[split]
    for sample in (records.sequence(index, 0) for index in range(len(records))):
        logits = (m(torch.tensor([sample.inputs])).logits[0] for m in models)
        p, q = (x[sample.prompt_length - 1 :].log_softmax(-1) for x in logits)
        samples.append((p.exp() * (p - q)).sum(-1))
    return samples


@pytest.mark.parametrize("beta", [0, 0.2, 1])
def test_the_gradient_is_that_of_the_divergence(beta):
    torch.manual_seed(0)
    logits, teacher = torch.randn(5, 30, requires_grad=True), torch.randn(5, 30).log_softmax(-1)
    q, p = logits.softmax(-1), teacher.exp()

    def kl(a, b):
        return (a * (a / b).log()).sum(-1)

    average = beta * p + (1 - beta) * q
    jensen_shannon = beta * kl(p, average) + (1 - beta) * kl(q, average)
    wanted = {0: kl(p, q), 1: kl(q, p)}.get(beta, jensen_shannon)
    ours = divergence(logits.detach().log_softmax(-1), teacher, beta)
    torch.testing.assert_close(ours, (wanted, *torch.autograd.grad(wanted.sum(), logits)))


@pytest.mark.parametrize(
    ("name", "options"),
    [("13b", {}), ("llama", {"beta": 0.5, "on_policy": 0.5}), spare("7b", {"beta": 1})],
)
def test_a_model_distilled_from_itself_has_a_loss_of_0(fit, models, name, options):
    loss, _ = fit(models[name], models[name], **options)
    assert abs(loss) < 1e-6


@pytest.mark.parametrize("padded", ["teacher", "student"])
def test_vocabularies_may_differ_by_padding(fit, models, tmp_path, padded):
    """The student also samples, and a tenth of its tokens would be beyond the teacher's rows."""
    model = plain_loop.pretrained(models["llama"])
    model.resize_token_embeddings(tiny.VOCABULARY + 40, mean_resizing=False)
    model.save_pretrained(tmp_path / "padded")
    tiny.tokenizer().save_pretrained(tmp_path / "padded")
    pair = {
        "teacher": models["llama"],
        "student": models["llama"],
        padded: str(tmp_path / "padded"),
    }
    loss, _ = fit(**pair, beta=1, on_policy=1)
    assert abs(loss) < 1e-6


@pytest.mark.parametrize(
    ("teacher", "student"),
    [
        ("gemma2", "opt"),
        ("opt", "granite"),
        *(spare(name, "qwen3") for name in ("mamba", "qwen2_moe", "gpt2", "gpt_oss")),
        spare("qwen3_5", "qwen3_5_moe"),
    ],
)
def test_teacher_and_student_may_be_of_any_family(fit, files, tmp_path, teacher, student):
    paths = [families.make(name, tmp_path / name) for name in (teacher, student)]
    loss, trainer = fit(*paths, data={"val": files["val"]}, run="run")
    assert loss == pytest.approx(torch.cat(forward_kl(*paths, trainer)).mean().item(), abs=1e-5)
    results = json.loads(Path("run/train_results.json").read_bytes())
    wanted = torch.stack([each.mean() for each in forward_kl(*paths, trainer, "val")]).mean().item()
    assert results["val_divergence_before"] == pytest.approx(wanted, abs=1e-5)
    assert results["monitor"] == "val/divergence"


def test_neither_models_logits_exist_at_once(fit, models, monkeypatch):
    whole, _ = fit(models["teacher"])
    rows, project = [], head.Head.project
    monkeypatch.setattr(head, "CHUNK_LOGITS", 4 * tiny.VOCABULARY)

    def counted(self, hidden, trained):
        rows.append(len(hidden))
        return project(self, hidden, trained)

    monkeypatch.setattr(head.Head, "project", counted)
    assert fit(models["teacher"])[0] == pytest.approx(whole, abs=1e-6)
    assert max(rows) == 4


def test_a_teacher_may_be_a_run_its_adapter_or_its_checkpoint(fit, python, models):
    python.name = models["llama"]
    python.fit(module=python.module(learning_rate=0.05), max_epochs=1, run="tuned")
    of_run, trainer = fit("tuned", run="student")
    assert of_run > 0.01
    assert trainer.run.config()["model"]["objective"]["init_args"]["teacher"] == str(
        Path("tuned").absolute()
    )
    for name in ("tuned/adapter", "tuned/checkpoints/last.ckpt"):
        assert fit(name)[0] == pytest.approx(of_run, abs=1e-6)
    assert abs(fit("tuned", model={"adapter": "tuned/adapter"})[0]) < 1e-6

    shutil.rmtree("tuned")  # which only training needs
    (scores,) = python.ours(run="student").test(
        trainer.lightning_module, python.data(), verbose=False
    )
    assert "test/rouge-l" in scores


def test_prompts_alone_are_validated_on_the_students_answers(fit, models):
    train, val = ([{"input": row["input"]} for row in tiny.records(n, n)] for n in (19, 3))
    data, settings = {"train": train, "val": val}, {"on_policy": 1, "beta": 1}
    with pytest.raises(UserError, match=r"without answers need --model\.objective\.on_policy 1"):
        fit(models["teacher"], data=data)
    fit(models["teacher"], data=data, model={"learning_rate": 0.01}, run="run", **settings)
    results = json.loads(Path("run/train_results.json").read_bytes())
    assert 0 < results["val/divergence"] != results["val_divergence_before"]
    assert (results["best_step"], "val/loss" in results) == (1, False)


def test_a_teacher_may_be_quantised(fit, models):
    loss, _ = fit(models["llama"], teacher_quantization="nf4")
    assert loss > 1e-3
    both = fit(models["llama"], model={"quantization": "nf4"}, teacher_quantization="nf4")
    assert abs(both[0]) < 1e-6


def test_another_tokenizer_is_refused_with_commands_that_work(fit, cli, models, files):
    with pytest.raises(UserError, match="has another tokenizer") as caught:
        fit(models["13b"])
    predict, train = (shlex.split(line)[1:] for line in re.findall("lit_sft .*", str(caught.value)))
    short = "--model.generation.max_new_tokens=3"
    said = cli(*(files["test"] if word == "PROMPTS" else word for word in predict), short).out
    predictions = re.search(r"Predictions: (\S+)", said)[1]
    train = [predictions if word == "PREDICTIONS" else word for word in train]
    cli("check", *train[1:], "--dump=dump.jsonl")
    answers = [json.loads(line)["predict"] for line in Path(predictions).read_text().splitlines()]
    first = json.loads(Path("dump.jsonl").read_text().splitlines()[0])
    learned = [label for label in first["labels"] if label >= 0]
    assert tiny.tokenizer().decode(learned[:-1]) == answers[0]


def test_another_chat_template_is_refused_with_an_option_that_works(fit, models, tmp_path):
    teacher = shutil.copytree(models["llama"], tmp_path / "teacher")
    tokenizer = AutoTokenizer.from_pretrained(teacher)
    tokenizer.chat_template = tiny.CHATML.replace("assistant\n", "assistant\n\n").replace(
        "role }}\n", "role }}\n\n"
    )
    tokenizer.save_pretrained(teacher)
    with pytest.raises(UserError, match="has another chat template") as caught:
        fit(str(teacher))
    template = str(caught.value).rpartition("--data.chat_template ")[2]
    assert abs(fit(str(teacher), data={"chat_template": template})[0]) < 1e-6


def test_a_teachers_instruction_must_be_in_the_records_or_be_waived(python, models, tmp_path):
    teacher = shutil.copytree(models["llama"], tmp_path / "teacher")
    RunSettings("Be brief.").write(teacher)
    python.name = models["llama"]

    def check(**data):
        module = python.module(objective=Distill(str(teacher)))
        preflight.check_objective(module.resolve_job(python.data(**data), TrainerSettings()))

    with pytest.raises(UserError, match=r"--data.instruction 'Be brief\.'"):
        check()
    check(instruction="Be brief.")
    check(instruction="")
    check(train=[row | {"instruction": "Be brief."} for row in tiny.records(19)])


def test_a_record_beyond_the_teachers_context_is_refused(fit, tmp_path):
    teacher = tiny.other("gpt2", tmp_path / "short", max_position_embeddings=40)
    with pytest.raises(UserError, match=r"takes 40 tokens.*--data.max_length 30"):
        fit(teacher)
    rows = [row | {"output": "rain"} for row in tiny.records(19)]
    loss, _ = fit(
        teacher,
        data={"train": rows, "max_length": 30},
        on_policy=0.5,
        model={"generation": {"max_new_tokens": 60}},
    )
    assert loss > 0


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({}, "needs a teacher"),
        ({"teacher": "t", "beta": 1.5}, "beta is 1.5. Set it from 0 to 1"),
        ({"teacher": "t", "on_policy": -1}, "on_policy is -1"),
        ({"teacher": "t", "temperature": 0}, "temperature is 0"),
    ],
)
def test_wrong_arguments(arguments, problem):
    with pytest.raises(UserError, match=problem):
        Distill(**arguments)

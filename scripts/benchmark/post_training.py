"""The speed and memory of an entire step of GRPO and of distillation, compared with TRL."""

import json
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any, NamedTuple

import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.nn.utils.rnn import pad_sequence

from lit_sft.cli.parser import CLI
from lit_sft.console import print_table
from lit_sft.data.batches.order import Order
from lit_sft.data.sample import IGNORE, Sample
from lit_sft.objectives import GRPO, Rollout
from lit_sft.training.job import TrainerSettings
from scripts.benchmark.workloads import (
    DEVICE,
    SMOLLM,
    Workload,
    in_new_process,
    now,
    peak_memory,
    random_model,
    spread,
    workload,
)

SAMPLES = 8
_ON_GPU = DEVICE == "cuda"
_SMOLLM_TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
# How many sequences TRL trains on at a time, and whether it recomputes. The first is its default.
TRL = {"trl": (8, True), "trl-plain": (8, False), "trl-one-by-one": (1, False)}


@dataclass(frozen=True)
class Sizes:
    steps: int
    records: int  # in a step
    new_tokens: int = 1


class Result(NamedTuple):
    seconds: float  # of a step, without the first
    answer_length: float
    peak: int


def _result(step_ends: list[float], answer_length: float) -> Result:
    seconds = (step_ends[-1] - step_ends[0]) / (len(step_ends) - 1)
    return Result(seconds, answer_length, peak_memory())


def checksum(prediction: str, _record: Any = None) -> float:
    """A reward that takes no time, and that differs within every group."""
    return sum(map(ord, prediction)) % 101


class KeepsCutOffRewards(GRPO):
    """A model with random weights never stops. Under GRPO's own rule its groups would have no
    signal, and lit_sft would skip the work that TRL does."""

    def judge(self, group: Sequence[Rollout]) -> list[Rollout]:
        return super().judge([replace(answer, is_cut_off=False) for answer in group])


def _job(work: Workload, sizes: Sizes, objective: list[str]) -> CLI:
    return work.cli(
        *("fit", *objective, "--model.lora.dropout=0", "--trainer.max_epochs=1"),
        f"--model.generation.max_new_tokens={sizes.new_tokens}",
        f"--data.global_batch_size={sizes.records}",
        f"--data.max_samples={sizes.steps * sizes.records}",
    )


def _grpo_job(work: Workload, sizes: Sizes) -> CLI:
    objective = [f"--model.objective={__name__}.KeepsCutOffRewards"]
    return _job(work, sizes, [*objective, f"--model.objective.reward={__name__}.checksum"])


def _distillation_job(work: Workload, sizes: Sizes, teacher: str) -> CLI:
    objective = ["--config=distill", f"--model.objective.teacher={teacher}"]
    if work.model != SMOLLM:  # the workload brings its own format, which no teacher has
        objective.append("--data.chat_template=plain")
    return _job(work, sizes, objective)


def _ours(job: CLI, sequences: int) -> Result:
    ends, lengths = [], []

    def end_step(*_: Any) -> None:
        ends.append(now())
        lengths.append(job.model.criterion.step_answers.answer_tokens / sequences)

    job.trainer.callbacks.append(LambdaCallback(on_train_batch_end=end_step))
    job.trainer.fit(job.model, job.datamodule)
    return _result(ends, statistics.fmean(lengths[1:]))


def _our_grpo(work: Workload, sizes: Sizes) -> Result:
    return _ours(_grpo_job(work, sizes), sizes.records * SAMPLES)


def _our_distillation(work: Workload, sizes: Sizes, teacher: str) -> Result:
    return _ours(_distillation_job(work, sizes, teacher), sizes.records)


def _sequences_in_order(job: CLI, sizes: Sizes) -> tuple[list[Sample], Any]:
    """The job's token ids in the job's order, and its tokenizer."""
    data = job.model.resolve_job(job.datamodule, TrainerSettings()).data
    samples = data.splits["train"]
    steps = map(Order(len(samples), sizes.records, seed=42).records, range(sizes.steps))
    return [samples.sequence(i, -1) for step in steps for i in step], data.format.tokenizer


def _trl_settings(work: Workload, contender: str, sequences: int) -> dict[str, Any]:
    at_a_time, recomputes = TRL[contender]
    return work.trl_settings() | {
        "per_device_train_batch_size": at_a_time,
        "gradient_accumulation_steps": sequences // at_a_time,
        "gradient_checkpointing": recomputes,
        "logging_steps": 1,
    }


def _trl_parts(work: Workload, job: CLI, ends: list[float]) -> dict[str, Any]:
    from transformers import AutoModelForCausalLM, TrainerCallback

    class Tick(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(now())

    return {
        "model": AutoModelForCausalLM.from_pretrained(
            work.model, dtype=work.dtype, device_map=DEVICE
        ),
        "peft_config": work.peft_config(job),
        "callbacks": [Tick()],
    }


def _trl_grpo(work: Workload, sizes: Sizes, contender: str) -> Result:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    job, ends = _grpo_job(work, sizes), []
    sequences, tokenizer = _sequences_in_order(job, sizes)

    class Trainer(GRPOTrainer):
        def _tokenize_prompts(self, prompts: list[str]) -> Any:
            return [sequences[int(number)].prompt for number in prompts], None, {}

    def reward(completions: list[str], **_: Any) -> list[float]:
        return list(map(checksum, completions))

    settings = _trl_settings(work, contender, sizes.records * SAMPLES)
    settings |= {"max_completion_length": sizes.new_tokens, "shuffle_dataset": False}
    with work.fast_products():
        trainer = Trainer(
            reward_funcs=reward,
            args=GRPOConfig(str(job.trainer.run.path), num_generations=SAMPLES, **settings),
            train_dataset=Dataset.from_dict({"prompt": list(map(str, range(len(sequences))))}),
            processing_class=tokenizer,
            **_trl_parts(work, job, ends),
        )
        trainer.train()
    logged = trainer.state.log_history[1 : sizes.steps]
    return _result(ends, statistics.fmean(entry["completions/mean_length"] for entry in logged))


def padded(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    def column(name: str, padding: int) -> torch.Tensor:
        return pad_sequence([torch.tensor(row[name]) for row in rows], True, padding)

    ids = column("input_ids", -1)
    mask = (ids >= 0).long()
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": column("labels", IGNORE)}


def _trl_distillation(work: Workload, sizes: Sizes, teacher: str, contender: str) -> Result:
    from datasets import Dataset
    from transformers import AutoModelForCausalLM
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    job, ends = _distillation_job(work, sizes, teacher), []
    sequences, tokenizer = _sequences_in_order(job, sizes)
    settings = _trl_settings(work, contender, sizes.records) | {"lmbda": 0.0, "beta": 0.0}
    with work.fast_products():
        GKDTrainer(
            teacher_model=AutoModelForCausalLM.from_pretrained(
                teacher, dtype=work.dtype, device_map=DEVICE
            ),
            args=GKDConfig(str(job.trainer.run.path), **settings),
            data_collator=padded,
            train_dataset=Dataset.from_list(
                [{"input_ids": s.ids, "labels": s.labels} for s in sequences]
            ),
            processing_class=tokenizer,
            **_trl_parts(work, job, ends),
        ).train()
    return _result(ends, statistics.fmean(s.answer_tokens for s in sequences[sizes.records :]))


def _race(work: Workload, calls: dict[str, tuple[Callable[..., Result], Any]], rounds: int) -> None:
    results: dict[str, list[Result]] = {name: [] for name in calls}
    for _ in range(rounds):  # interleaved, so that background load affects all alike
        for name, (function, arguments) in calls.items():
            results[name].append(in_new_process(function, work, *arguments))
            work.remove_runs()
    rows = []
    for name, own in results.items():
        seconds, lengths, peaks = zip(*own, strict=True)
        length, peak = statistics.median(lengths), statistics.median(peaks) / 1e9
        rows.append([name, spread(seconds, 2), f"{length:.0f}", f"{peak:.2f}"])
    print_table(work.name, ["", "seconds a step", "tokens in an answer", "peak GB"], rows)


def _with_english_records(work: Workload) -> Workload:
    """SmolLM2 cannot write Chinese, and takes several tokens for each of its characters."""
    if work.model != SMOLLM:
        return work
    lines = (files("lit_sft") / "demo/train.jsonl").read_text("utf-8").splitlines()
    path = work.folder / "english.json"
    path.write_text(json.dumps([json.loads(line) for line in lines if line.isascii()]))
    return replace(work, train=path)


def grpo(
    workloads: str = "7b" if _ON_GPU else "proportioned",
    contenders: str = "lit_sft,trl,trl-plain,trl-one-by-one",
    steps: int = 4 if _ON_GPU else 2,
    prompts: int = 8 if _ON_GPU else 4,
    new_tokens: int = 64,
    rounds: int = 1 if _ON_GPU else 3,
) -> None:
    """Seconds for a step of GRPO with LoRA on all layers: 8 answers to each prompt, their rewards,
    and the update. The first step is not timed. TRL generates without vLLM."""
    sizes = Sizes(steps, prompts, new_tokens)
    calls = {
        name: (_trl_grpo, [sizes, name]) if name in TRL else (_our_grpo, [sizes])
        for name in contenders.split(",")
    }
    for name in workloads.split(","):
        with workload(name, targets="all") as work:
            _race(_with_english_records(work), calls, rounds)


def distillation(
    student: str = "7b" if _ON_GPU else "smollm2",
    teacher: str = "7b",
    contenders: str = "lit_sft,trl,trl-plain,trl-one-by-one",
    steps: int = 6 if _ON_GPU else 3,
    records: int = 32 if _ON_GPU else 8,
    rounds: int = 1 if _ON_GPU else 3,
) -> None:
    """Seconds for a step of distillation on the records' own answers, with LoRA on all layers. The
    first step is not timed. SmolLM2's teacher is always its 360M."""
    with workload(student, targets="all") as work:
        path = _SMOLLM_TEACHER
        if work.model != SMOLLM:
            path = random_model(teacher, work.folder / "teacher", f"{work.model}/tokenizer.model")
        given = [Sizes(steps, records), path]
        calls = {
            name: (_trl_distillation, [*given, name]) if name in TRL else (_our_distillation, given)
            for name in contenders.split(",")
        }
        _race(_with_english_records(work), calls, rounds)

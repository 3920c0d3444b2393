"""DPO's speed and memory, with its reference pass, compared with TRL."""

import json
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, NamedTuple
from unittest.mock import patch

from lightning.pytorch.callbacks import LambdaCallback

from lit_sft.cli.parser import CLI
from lit_sft.console import print_table
from lit_sft.data.batches.order import Order
from lit_sft.training.job import TrainerSettings
from lit_sft.training.logprobs import LogprobRunner
from scripts.benchmark.defaults import with_wrong_answers
from scripts.benchmark.workloads import (
    DEVICE,
    Workload,
    csl_records,
    in_new_process,
    now,
    peak_memory,
    spread,
    workload,
)

BATCH = 8
_PLAIN = {"gradient_checkpointing": False}
_ONE = _PLAIN | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH}
TRL = {
    "trl": {},
    "trl-plain": _PLAIN,
    "trl-one-by-one": _ONE,
    "trl-precomputed": _ONE | {"precompute_ref_log_probs": True},
}


class _Result(NamedTuple):
    reference: float  # seconds for each pair in a reference pass that precedes the steps, if any
    step: float  # seconds for each pair in a step
    first_loss: float
    peak: int


class _Clock:
    """Times the entire reference pass, and all steps but the first."""

    def __init__(self) -> None:
        self._reference = 0.0
        self._step_ends: list[float] = []

    def timing_the_reference(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def timed(*arguments: Any) -> Any:
            start = now()
            result = function(*arguments)
            self._reference += now() - start
            return result

        return timed

    def end_step(self, *_: Any, **__: Any) -> None:
        self._step_ends.append(now())

    def result(self, first_loss: float) -> _Result:
        ends = self._step_ends
        step = (ends[-1] - ends[0]) / (len(ends) - 1)
        return _Result(self._reference / len(ends) / BATCH, step / BATCH, first_loss, peak_memory())


def _job(work: Workload) -> CLI:
    settings = (f"--data.global_batch_size={BATCH}", "--trainer.max_epochs=1")
    return work.cli("fit", "--config=dpo", "--model.lora.dropout=0", *settings)


def _ours(work: Workload) -> _Result:
    job, clock, losses = _job(work), _Clock(), []

    def end_step(_trainer: Any, _module: Any, outputs: Any, *_: Any) -> None:
        clock.end_step()
        losses.append(outputs["mean_loss"])

    job.trainer.callbacks.append(LambdaCallback(on_train_batch_end=end_step))
    timed = clock.timing_the_reference(LogprobRunner.prepare_reference)
    with patch.object(LogprobRunner, "prepare_reference", timed):
        job.trainer.fit(job.model, job.datamodule)
    return clock.result(losses[0])


def _rows_for_trl(job: CLI) -> tuple[list[dict[str, list[int]]], Any]:
    """The job's token ids in the job's order, and its tokenizer."""
    data = job.model.resolve_job(job.datamodule, TrainerSettings()).data
    samples, rows = data.splits["train"], []
    for step in map(Order(len(samples), BATCH, seed=42).records, range(len(samples) // BATCH)):
        for chosen, rejected in map(samples.sequences, step):
            end = chosen.prompt_length
            answers = {"chosen_ids": chosen.ids[end:], "rejected_ids": rejected.ids[end:]}
            rows.append({"prompt_ids": chosen.ids[:end]} | answers)
    return rows, data.format.tokenizer


def _trl(work: Workload, options: dict[str, Any]) -> _Result:
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import DPOConfig, DPOTrainer

    job, clock = _job(work), _Clock()

    class Trainer(DPOTrainer):
        _precompute_ref_logps = clock.timing_the_reference(DPOTrainer._precompute_ref_logps)

        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset  # which is tokenised already

    class Tick(TrainerCallback):
        on_step_end = staticmethod(clock.end_step)

    rows, tokenizer = _rows_for_trl(job)
    settings = work.trl_settings() | {"logging_steps": 1, "max_length": None} | options
    with work.fast_products():
        trainer = Trainer(
            AutoModelForCausalLM.from_pretrained(work.model, dtype=work.dtype, device_map=DEVICE),
            args=DPOConfig(str(job.trainer.run.path), **settings),
            train_dataset=Dataset.from_list(rows),
            processing_class=tokenizer,
            peft_config=work.peft_config(job),
            callbacks=[Tick()],
        )
        trainer.train()
    return clock.result(trainer.state.log_history[0]["loss"])


def _row(name: str, results: list[_Result]) -> list[str]:
    references, steps, losses, peaks = zip(*results, strict=True)
    rates = [1 / (reference + step) for reference, step in zip(references, steps, strict=True)]
    share = statistics.median(references) * statistics.median(rates)
    peak = statistics.median(peaks) / 1e9
    return [name, spread(rates, 2), f"{share:.0%}" * bool(share), f"{losses[0]:.4f}", f"{peak:.2f}"]


def preferences(
    workloads: str = "7b" if DEVICE == "cuda" else "proportioned",
    contenders: str = "lit_sft,trl-one-by-one,trl-precomputed",
    steps: int = 3,
    rounds: int = 3,
    targets: str = "all",
    precision: str | None = None,
) -> None:
    """Pairs a second and peak memory of DPO with LoRA, for steps of 8 pairs.

    A pair is a CSL abstract with its own title and with the next abstract's.
    """
    pairs = with_wrong_answers(csl_records("train")[: steps * BATCH])
    for name in workloads.split(","):
        with workload(name, "lora", targets, precision) as for_sft:
            work = replace(for_sft, train=for_sft.folder / "pairs.json")
            work.train.write_text(json.dumps(pairs))
            results: dict[str, list[_Result]] = {each: [] for each in contenders.split(",")}
            for _ in range(rounds):  # interleaved, so that background load affects all alike
                for contender, own in results.items():
                    call = (_ours, work) if contender == "lit_sft" else (_trl, work, TRL[contender])
                    own.append(in_new_process(*call))
                    work.remove_runs()
        header = ["", "pairs a second", "in a reference pass", "first loss", "peak GB"]
        print_table(name, header, [_row(*each) for each in results.items()])

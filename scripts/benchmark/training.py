"""Training speed and memory, compared with TRL."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.autograd import DeviceType

from lit_sft.cli.parser import CLI
from lit_sft.console import print_table
from lit_sft.data.batches.loaders import Step
from lit_sft.data.batches.order import Order
from lit_sft.memory.estimate import ModelShape
from lit_sft.models.build import build_model, initial_values
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.nn import moe
from lit_sft.models.nn.recompute import MODES
from lit_sft.storage import checkpoint
from scripts.benchmark.workloads import (
    DEVICE,
    SHAPES,
    Workload,
    in_new_process,
    now,
    peak_memory,
    spread,
    workload,
)

# The reference job gives each of its 8 GPUs 32 records in a step.
BATCH = 32 if DEVICE == "cuda" else 8
# With frozen routers lit_sft has no load-balancing loss, so TRL's fastest settings omit it too.
_PLAIN = {"gradient_checkpointing": False, "router_aux_loss_coef": 0.0}
_ONE = _PLAIN | {"per_device_train_batch_size": 1}
_GROUPED = _PLAIN | {"train_sampling_strategy": "group_by_length"}
TRL = {
    "trl": {},
    "trl-packed": _ONE | {"packing": True},
    "trl-grouped": _GROUPED,
    "trl-grouped-16": _GROUPED | {"per_device_train_batch_size": 16},
    "trl-padding-free": _PLAIN | {"padding_free": True, "max_length": None},
    "trl-one-by-one": _ONE | {"gradient_accumulation_steps": BATCH},
}
_ONE_MICRO_BATCH = f"--data.micro_batch_size={BATCH}"
OURS = {
    "lit_sft": [],
    **{f"lit_sft-{kernels}": [f"--model.kernels={kernels}"] for kernels in ("compiled", "plain")},
    **{f"lit_sft-micro-{n}": [f"--data.micro_batch_size={n}"] for n in (1, 2, 4, 8)},
    **{mode: [f"--model.recompute={mode}", _ONE_MICRO_BATCH] for mode in MODES},
    "qlora": ["--config=qlora", "--model.recompute=none", _ONE_MICRO_BATCH],
}


class _Result(NamedTuple):
    read: float  # tokens per second, counted in the records
    computed: float  # tokens per second in the linear layers: without shared ones, with padding
    peak: int


class _Clock:
    """Counts tokens and time, without the first step."""

    def __init__(self) -> None:
        self.read = self.computed = 0
        self.marks: list[tuple[int, int, float]] = []

    def add(self, read: int, computed: int) -> None:
        self.read += read
        self.computed += computed

    def end_step(self) -> None:
        self.marks.append((self.read, self.computed, now()))

    def result(self) -> _Result:
        read, computed, seconds = (
            b - a for a, b in zip(self.marks[0], self.marks[-1], strict=True)
        )
        return _Result(read / seconds, computed / seconds, peak_memory())


def _job(work: Workload, steps: int, *arguments: str) -> CLI:
    sizes = (f"--data.global_batch_size={BATCH}", f"--data.max_samples={steps * BATCH}")
    return work.cli("fit", *sizes, "--trainer.max_epochs=1", *arguments)


def _ours(work: Workload, steps: int, arguments: list[str]) -> _Result:
    job, clock = _job(work, steps, *arguments), _Clock()

    def tick(_trainer: Any, _module: Any, _outputs: Any, step: Step, _index: int) -> None:
        clock.add(step.tokens, step.computed_tokens)
        clock.end_step()

    job.trainer.callbacks.append(LambdaCallback(on_train_batch_end=tick))
    job.trainer.fit(job.model, job.datamodule)
    return clock.result()


def _trl_trainer(work: Workload, job: CLI, options: dict[str, Any]) -> Any:
    """A TRL trainer that sees the job's token ids, in the job's order."""
    from datasets import Dataset
    from transformers import AutoModelForCausalLM
    from trl import SFTConfig, SFTTrainer

    data = job.datamodule.read_splits()
    samples = data.splits["train"]
    steps = map(Order(len(samples), BATCH, seed=42).records, range(len(samples) // BATCH))
    order = [sample for step in steps for i in step for sample in samples.sequences(i)]
    rows = [{"input_ids": sample.ids, "labels": sample.labels} for sample in order]
    stored = (
        torch.float32 if work.finetuning == "full" else work.dtype
    )  # fp32 master weights, like ours
    model = AutoModelForCausalLM.from_pretrained(work.model, dtype=stored, device_map=DEVICE)
    lora = None if work.finetuning == "full" else work.peft_config(job)
    return SFTTrainer(
        model,
        SFTConfig(str(job.trainer.run.path), **work.trl_settings() | options),
        train_dataset=Dataset.from_list(rows),
        processing_class=data.format.tokenizer,
        peft_config=lora,
    )


def _trl(work: Workload, steps: int, options: dict[str, Any]) -> _Result:
    from transformers import TrainerCallback

    trainer, clock = _trl_trainer(work, _job(work, steps), options), _Clock()
    take_step = trainer.training_step

    def counted(model: Any, batch: dict[str, Any], *rest: Any) -> Any:
        real, computed = batch.get("attention_mask"), batch["input_ids"].numel()
        clock.add(computed if real is None else int(real.sum()), computed)
        return take_step(model, batch, *rest)

    class Tick(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            clock.end_step()

    trainer.training_step = counted
    trainer.add_callback(Tick())
    with work.fast_products():
        trainer.train()
    return clock.result()


def _weights_per_token(lm: CausalLM) -> tuple[float, float]:
    """The base and adapter weights that one token uses. In an MoE it skips most experts."""
    moe_block = next(iter(moe.find(lm).values()), None)
    share = moe.per_token(moe_block) / moe_block.num_experts if moe_block else 1
    weights = lm.layers.named_parameters()
    met = {p: p.numel() * (share if ".experts." in name else 1) for name, p in weights}
    added = sum(met[parameter] for parameter in lm.added.values())
    return sum(met.values()) - added, added


def _limit(work: Workload, steps: int) -> tuple[float, float]:
    """The best matmul rate at the model's sizes, and the operations that one token needs."""
    job = _job(work, steps)
    lm = build_model(job.model.model_spec, dtype=work.dtype)
    shape, samples = ModelShape.of(lm), job.datamodule.read_splits().splits["train"]
    lengths, answers = samples.column("tokens").astype(float), samples.column("answer_tokens")
    # A weight is used in the forward pass, for its input's gradient, and if it trains for its own.
    uses = 3 if work.finetuning == "full" else 2
    own, added = _weights_per_token(lm)
    needed = 2 * uses * (own + shape.embedding * answers.sum() / lengths.sum())
    query_width = shape.heads * shape.head_width
    needed += 6 * (added + shape.layers * query_width * (lengths**2).sum() / lengths.sum())
    sizes = (int(lengths.mean() * BATCH), shape.hidden, lm.config.intermediate_size)
    x, w = (torch.randn(n, sizes[1], dtype=work.dtype, device=DEVICE) for n in sizes[::2])
    result, rates = x @ w.T, []
    for _ in range(15):
        start = time.perf_counter()
        with work.fast_products():
            for _ in range(10):
                torch.mm(x, w.T, out=result)
        float(result[0, 0])  # waits for a GPU
        rates.append(20 * x.numel() * len(w) / (time.perf_counter() - start))
    return statistics.median(rates), needed


def _race(work: Workload, names: list[str], steps: int, rounds: int) -> None:
    contenders: dict[str, tuple[Callable[..., Any], Any]] = {
        "limit": (_limit, ()),
        **{name: (_trl, [TRL[name]]) if name in TRL else (_ours, [OURS[name]]) for name in names},
    }
    results: dict[str, list[Any]] = {name: [] for name in contenders}
    for _ in range(rounds):  # interleaved, so that background load affects all alike
        for name, (function, options) in contenders.items():
            results[name].append(in_new_process(function, work, steps, *options))
            work.remove_runs()
    limits = [rate / needed for rate, needed in results["limit"]]
    rate = statistics.median(rate for rate, _ in results["limit"])
    rows = [["the limit", "", spread(limits), f"{rate / 1e9:,.0f} GFLOP/s", ""]]
    for name in names:
        read, computed, peaks = zip(*results[name], strict=True)
        # Neither sharing nor padding counts as efficiency.
        useful = min(statistics.median(read), statistics.median(computed))
        share, peak = useful / statistics.median(limits), statistics.median(peaks) / 1e9
        rows.append([name, spread(read), spread(computed), f"{share:.0%}", f"{peak:.2f}"])
    header = ["", "read a second", "computed a second", "of the limit", "peak GB"]
    print_table(f"{work.name}, in tokens", header, rows)


def training(
    workloads: str = "7b,13b" if DEVICE == "cuda" else "proportioned,system-prompt,smollm2",
    contenders: str = "lit_sft,trl,trl-packed" + ",trl-one-by-one" * (DEVICE == "cpu"),
    steps: int = 12 if DEVICE == "cuda" else 4,
    rounds: int = 1 if DEVICE == "cuda" else 3,
    finetuning: str = "lora",
    targets: str | None = None,
    precision: str | None = None,
) -> None:
    """Tokens a second and peak memory, for steps of CSL records. The first step is not timed.

    On a CPU without half-precision instructions, TRL and the limit get lit_sft's products in fp32.
    """
    for name in workloads.split(","):
        with workload(name, finetuning, targets, precision) as work:
            # TRL has no Baichuan2 of its own to run.
            ours_only = name in SHAPES and SHAPES[name][-1]
            names = [n for n in contenders.split(",") if n in OURS or not ours_only]
            _race(work, names, steps, rounds)


def _profile(work: Workload, steps: int, arguments: list[str]) -> dict[str, float]:
    """Seconds in each op, over all steps but the first."""
    job, profiler = _job(work, steps, *arguments), torch.profiler.profile()

    def switch(trainer: Any, *_: Any) -> None:
        if trainer.global_step == 1:
            profiler.start()
        elif trainer.global_step == steps:
            profiler.stop()

    job.trainer.callbacks.append(LambdaCallback(on_train_batch_end=switch))
    job.trainer.fit(job.model, job.datamodule)
    rows = profiler.key_averages()
    if DEVICE == "cpu":
        return {row.key: row.self_cpu_time_total / 1e6 for row in rows}
    # The profiler counts a kernel's time again for the op that has launched it.
    kernels = (r for r in rows if r.device_type == DeviceType.CUDA and not r.is_user_annotation)
    return {row.key: row.self_device_time_total / 1e6 for row in kernels}


def profile(
    model: str = "proportioned",
    contender: str = "lit_sft",
    targets: str | None = None,
    precision: str | None = None,
    steps: int = 3,
) -> None:
    """Where a step's time goes, by torch's profiler."""
    with workload(model, "lora", targets, precision) as work:
        seconds = Counter(in_new_process(_profile, work, steps, OURS[contender]))
    rows = [
        [name, f"{1000 * own / (steps - 1):,.0f}", f"{own / seconds.total():.1%}"]
        for name, own in [("all", seconds.total()), *seconds.most_common(24)]
    ]
    print_table(model, ["", "ms a step", "share"], rows)


def recompute(model: str = "proportioned-alibi", steps: int = 3, rounds: int = 3) -> None:
    """What each of model.recompute's modes, and QLoRA, costs."""
    with workload(model) as work:
        _race(work, [*MODES, "qlora"], steps, rounds)


def _curves(work: Workload, steps: int) -> list[list[float]]:
    from peft import set_peft_model_state_dict

    settings = ("--model.lora.dropout=0", "--model.learning_rate=2e-3", "--model.warmup_steps=3")
    options = {"learning_rate": 2e-3, "warmup_steps": 3, "lr_scheduler_type": "cosine"}
    job = _job(work, steps, *settings)
    trainer = _trl_trainer(work, job, _PLAIN | options | {"logging_steps": 1})
    start = initial_values(build_model(job.model.model_spec, dtype=work.dtype), 42)
    set_peft_model_state_dict(trainer.model, dict(start))
    trainer.train()
    job.trainer.fit(job.model, job.datamodule)
    theirs = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    saved = checkpoint.read(job.trainer.run.last_checkpoint)
    return [saved["callbacks"]["progress"]["losses"], theirs]


def curve(model: str = "small", steps: int = 40) -> None:
    """Our loss and TRL's, from the same adapter on the same batches, with dropout off."""
    with workload(model) as work:
        pairs = list(enumerate(zip(*in_new_process(_curves, work, steps), strict=True), 1))
    rows = [[n, f"{a:.5f}", f"{b:.5f}"] for n, (a, b) in pairs if n == 1 or n % 10 == 0]
    print_table("loss", ["step", "lit_sft", "TRL"], rows)
    print(f"The largest difference is {max(abs(a - b) for _, (a, b) in pairs):.1e}.")

"""The models and records to measure, and running each measurement in a separate process."""

import json
import multiprocessing
import os
import re
import shlex
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

import torch

from lit_sft.cli.doctor.processes import reserved_port, torchrun_environment
from lit_sft.cli.logging_setup import set_up_logging
from lit_sft.cli.parser import CLI
from lit_sft.data.chat.format import ChatFormat
from lit_sft.data.chat.tokens import BaichuanTokens
from lit_sft.models.baichuan2.tokenizer import CHAT_TEMPLATE
from lit_sft.models.build import build_model
from lit_sft.models.precision import dtype_of
from lit_sft.models.pretrained.loader import build_empty
from lit_sft.models.pretrained.source import load_config, load_tokenizer
from lit_sft.models.trained import OWN_KEYS
from lit_sft.ops import cpu_matmul

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Mostly the reference experiment's settings, so that no figure depends on the rules for `auto`.
_FIXED_SETTINGS = shlex.split(
    "--data.val_size=0 --data.max_length=1024 --data.global_batch_size=256 --model.warmup_steps=0 "
    "--model.learning_rate=1e-5 --model.generation.max_new_tokens=512 --trainer.devices=1 "
    "--trainer.enable_progress_bar=false"
)
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# The four sizes above, the vocabulary size, and whether the model is a Baichuan2-13B. The others
# are Llamas, which TRL can run. With a vocabulary of 6,144 the head is 5% of the work, as in the
# 13B.
SHAPES = {
    "proportioned": (768, 2048, 12, 6, 6144, False),
    "system-prompt": (768, 2048, 12, 6, 6144, False),  # with the records of `_with_system_prompt`
    "proportioned-alibi": (768, 2048, 12, 6, 6144, True),
    "full-vocabulary": (768, 2048, 12, 6, 125696, True),
    "teacher": (1024, 2816, 20, 8, 6144, False),  # for the proportioned model
    "small": (128, 352, 4, 2, 6144, False),
    "small-alibi": (128, 352, 4, 4, 6144, True),
    "deep": (32, 88, 40, 4, 6144, True),
    "thin-13b": (512, 1408, 40, 8, 125696, True),
    "300m": (1024, 2816, 20, 8, 12288, True),
    "1b": (2048, 5456, 19, 16, 24576, True),
    "1b-full-vocabulary": (1536, 4096, 24, 12, 125696, True),
    "7b": (4096, 11008, 32, 32, 125696, False),
    "13b": (5120, 13696, 40, 40, 125696, True),
}
# The model type, the four sizes, the vocabulary size, the key heads, the head size, and other keys.
# They are Gemma 3 270M, a small Gemma 2, Llama 3 8B, 8 layers of Qwen3-30B-A3B at 1/4 width, and
# 8 layers of Qwen3.5-0.8B.
_MOE = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 192}
_RECURRENT = {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
OTHER_FAMILIES = {
    "gemma3": ("gemma3_text", 640, 2048, 18, 4, 262144, 1, 256, {"sliding_window": 512}),
    "small-softcap": ("gemma2", 128, 352, 4, 4, 6144, 2, 32, {"sliding_window": 4096}),
    "llama-8b": ("llama", 4096, 14336, 32, 32, 128256, 8, 128, {}),
    "qwen3-moe": ("qwen3_moe", 512, 1536, 8, 8, 6144, 1, 128, _MOE | {"norm_topk_prob": True}),
    "qwen3.5": ("qwen3_5_text", 1024, 3584, 8, 8, 6144, 2, 256, _RECURRENT),
}


def config_of(shape: str) -> dict[str, Any]:
    if shape in OTHER_FAMILIES:
        *values, others = OTHER_FAMILIES[shape]
        keys = ["model_type", *_SIZES, "vocab_size", "num_key_value_heads", "head_dim"]
        return dict(zip(keys, values, strict=True), pad_token_id=0) | others
    *sizes, vocabulary, alibi = SHAPES[shape]
    config = dict(zip(_SIZES, sizes, strict=True), vocab_size=vocabulary, pad_token_id=0)
    if alibi:
        return config | {"model_type": "baichuan"}
    return config | {"model_type": "llama", "max_position_embeddings": 4096}


def reference_data() -> Path:
    if "LIT_SFT_REFERENCE_DATA" not in os.environ:
        raise SystemExit(
            "Set LIT_SFT_REFERENCE_DATA to a folder with csl/train.json, csl/test.json and "
            "Baichuan2's tokenizer.model in baichuan2/published/."
        )
    return Path(os.environ["LIT_SFT_REFERENCE_DATA"]).absolute()


def csl_records(split: str) -> list[dict[str, str]]:
    return json.loads((reference_data() / f"csl/{split}.json").read_bytes())


def random_model(shape: str, folder: Path, tokenizer: str | Path) -> str:
    """All layers share one set of values in the file, so even the 13B is written in seconds."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config_of(shape)))
    shutil.copyfile(tokenizer, folder / "tokenizer.model")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BaichuanTokenizer"}')
    generator, values, weights = torch.Generator().manual_seed(0), {}, {}
    for name, p in build_empty(load_config(str(folder)), torch.bfloat16, False).named_parameters():
        if (kind := re.sub(r"\d", "", name)) not in values:
            value = torch.empty(p.shape, dtype=torch.bfloat16)
            # A fast decay of a recurrent state would slow TRL down with subnormal numbers.
            mean = -4 if name.endswith("A_log") else int(p.dim() == 1)
            values[kind] = value.normal_(mean, 0.02, generator=generator)
        weights[name] = values[kind]
    torch.save(weights, folder / "pytorch_model.bin")
    return str(folder)


class _FoldedTokens(BaichuanTokens):
    size: int

    def _tokenize(self, text: str) -> list[int]:
        return [token % self.size for token in super()._tokenize(text)]

    def definition(self) -> str:
        return super().definition() + str(self.size)


class _Folded(ChatFormat):
    """Baichuan2's tokens, modulo a smaller vocabulary's size, so that lengths stay real."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        super().__init__(tokenizer, CHAT_TEMPLATE)
        self.tokens = _FoldedTokens(tokenizer, self.stop_ids)
        self.tokens.size = self.size = size

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.tokenizer, self.size)


@dataclass
class Workload:
    name: str
    model: str
    folder: Path
    train: Path
    finetuning: str
    targets: str | None
    precision: str | None

    @property
    def dtype(self) -> torch.dtype:
        return dtype_of(self.precision, DEVICE)

    def cli(self, command: str, *arguments: str) -> CLI:
        """Create the module, the data and the Trainer, as the command line would."""
        usual = [f"--model.name_or_path={self.model}", f"--model.finetuning={self.finetuning}"]
        usual += [f"--data.train={self.train}", f"--data.test={reference_data()}/csl/test.json"]
        usual += [f"--run={self.folder}/runs/{uuid4().hex}", *_FIXED_SETTINGS]
        if self.finetuning == "lora":
            usual += [f"--model.lora.targets={self.targets or 'qkv'}", "--model.lora.dropout=0.1"]
        if self.precision:
            usual.append(f"--trainer.precision={self.precision}")
        cli = CLI(command, [*usual, *arguments])
        if self.model != SMOLLM:
            vocabulary = config_of(self.name)["vocab_size"]
            folded = _Folded(load_tokenizer(self.model), vocabulary)
            cli.datamodule.chat_format = lambda *_: folded
        return cli

    def fast_products(self) -> AbstractContextManager[Any]:
        """Gives other code the matrix products that lit_sft uses on this device."""
        return cpu_matmul.at_full_speed(torch.device(DEVICE), self.dtype)

    def peft_config(self, job: CLI) -> Any:
        """The job's LoRA, for TRL."""
        from peft import LoraConfig

        tuning = build_model(job.model.model_spec, dtype=self.dtype).tuning
        return LoraConfig(**{key: value for key, value in tuning.items() if key not in OWN_KEYS})

    def trl_settings(self) -> dict[str, Any]:
        """For one epoch in the given order, in this precision, that saves and reports nothing."""
        return {
            "num_train_epochs": 1,
            "train_sampling_strategy": "sequential",
            "use_cpu": DEVICE == "cpu",
            "bf16": self.dtype == torch.bfloat16,
            "fp16": self.dtype == torch.float16,
            "report_to": [],
            "save_strategy": "no",
        }

    def remove_runs(self) -> None:
        """Free the disk space, because a full fine-tuning run takes gigabytes."""
        shutil.rmtree(self.folder / "runs", ignore_errors=True)


def _with_system_prompt(model: str, target: Path) -> Path:
    """One system prompt of 400 tokens, then 60 characters of an abstract and its title."""
    records, tokenizer = csl_records("train"), load_tokenizer(model)
    text = "".join(record["input"] for record in records[-20:])
    system = tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)[:400])
    rows = [
        {"system": system, "instruction": record["input"][:60], "output": record["output"]}
        for record in records
    ]
    target.write_text(json.dumps(rows))
    return target


@contextmanager
def workload(
    name: str, finetuning: str = "lora", targets: str | None = None, precision: str | None = None
) -> Iterator[Workload]:
    with TemporaryDirectory() as scratch:
        folder, tokenizer = Path(scratch), reference_data() / "baichuan2/published/tokenizer.model"
        model = SMOLLM if name == "smollm2" else random_model(name, folder / "model", tokenizer)
        train = reference_data() / "csl/train.json"
        if name == "system-prompt":
            train = _with_system_prompt(model, folder / "train.json")
        yield Workload(name, model, folder, train, finetuning, targets, precision)


def _quietly(function: Callable[..., Any], *arguments: Any) -> Any:
    set_up_logging()
    with Path(os.devnull).open("w") as nowhere:
        for stream in (1, 2):
            os.dup2(nowhere.fileno(), stream)
    return function(*arguments)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a new process, so that its peak memory is measured alone."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each of its trainers
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_quietly, function, *arguments).result()


def on_ranks(ranks: int, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Call a function in a new process for each rank, as torchrun would, on one thread each."""
    with reserved_port() as port, ThreadPoolExecutor(ranks) as pool:
        environments = (torchrun_environment(rank, ranks, port) for rank in range(ranks))
        return list(pool.map(partial(in_new_process, _as_rank, function, arguments), environments))


def _as_rank(function: Callable[..., Any], arguments: Any, environment: dict[str, str]) -> Any:
    os.environ.update(environment)
    torch.set_num_threads(1)
    return function(*arguments)


def layout_arguments(layout: str) -> list[str]:
    """For configs joined by +. `hsdp` shards over two ranks, or on one node it would be FSDP."""
    names = layout.split("+")
    shard = ["--trainer.strategy.shard=2"] if "hsdp" in names else []
    return [f"--config={name}" for name in names] + shard


def now() -> float:
    """The time, once a GPU has done all its work."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_memory() -> int:
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated()
    return peak_resident_memory(os.getpid())


def peak_resident_memory(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def reset_peak_memory() -> None:
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        reset_peak_resident_memory(os.getpid())


def reset_peak_resident_memory(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets VmHWM


def spread(values: list[float], digits: int = 0) -> str:
    low, middle, high = (f"{f(values):,.{digits}f}" for f in (min, statistics.median, max))
    return f"{middle} ({low} to {high})"

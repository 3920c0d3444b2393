"""Training a tiny Baichuan2 under each strategy, and comparing it with one CPU process in fp32.

The model and its tokenizer are generated on the spot, so nothing is downloaded.
"""

import io
import json
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import sentencepiece
import torch
from safetensors.torch import save_file
from torch import Tensor

from lit_sft import files
from lit_sft.cli.doctor import processes
from lit_sft.data.source_files import find_files
from lit_sft.models.precision import dtype_of
from lit_sft.models.pretrained.loader import build_empty
from lit_sft.models.pretrained.source import load_config
from lit_sft.ops.kernels import KernelChoice
from lit_sft.storage.run.folder import Run

_RECORDS = "demo://train"
_VOCABULARY = 2048
# The heads are as wide as the real model's, so that a GPU runs the same attention kernel.
_SIZES = {
    "hidden_size": 512,
    "intermediate_size": 352,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "vocab_size": _VOCABULARY,
}


def _write_tiny_model(folder: Path, alibi: bool) -> Path:
    """With `alibi` it has the architecture of Baichuan2-13B, and otherwise that of the 7B."""
    positions = {} if alibi else {"max_position_embeddings": 4096}
    files.write_json(folder / "config.json", {"model_type": "baichuan", **_SIZES, **positions})
    files.write(folder / "tokenizer.model", _tokenizer())
    generator = torch.Generator().manual_seed(0)
    weights = {}
    model = build_empty(load_config(str(folder)), torch.float32, packed=False)
    for name, empty in model.named_parameters():
        if empty.dim() == 1:  # a norm's weight
            weights[name] = torch.ones(empty.shape)
        else:
            weights[name] = torch.randn(empty.shape, generator=generator) / empty.size(1) ** 0.5
    save_file(weights, folder / "model.safetensors")
    return folder


def _tokenizer() -> bytes:
    (path,) = find_files(_RECORDS, "train")
    records = map(json.loads, path.read_bytes().splitlines())
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(text for record in records for text in record.values()),
        model_writer=model,
        model_type="bpe",
        vocab_size=_VOCABULARY,
        byte_fallback=True,
        add_dummy_prefix=False,
        normalization_rule_name="identity",  # the default would drop line breaks
        user_defined_symbols=["<reserved_106>", "<reserved_107>"],  # Baichuan2's two roles
        minloglevel=2,
    )
    return model.getvalue()


# zero3_nvme is left out because it needs a disk that the user chooses, and qlora because its result
# differs.
STRATEGIES = (
    "ddp,zero1,zero2,zero3,zero2_offload,zero3_offload,fsdp,hsdp,cp,tp,pp,parameter_server,"
    "fsdp+cp,fsdp+tp,fsdp+pp,cp+tp"
)
# For these strategies, the number of devices must be a multiple of the given number.
_DEVICES = {
    "cp": 2,
    "tp": 2,
    "pp": 2,
    "fsdp+cp": 2,
    "hsdp": 4,
    "fsdp+tp": 4,
    "fsdp+pp": 4,
    "cp+tp": 4,
}
# Three steps with dropout, then a validation. AdamW or clipping would hide a wrong gradient scale.
_JOB = shlex.split(
    f"--data.train={_RECORDS} --data.max_samples=52 --data.val_size=4 --data.max_length=96 "
    "--data.global_batch_size=16 --trainer.max_epochs=1 --trainer.gradient_clip_val=0 "
    "--model.optimizer=sgd --model.learning_rate=0.05 --model.lora.targets=all "
    "--model.lora.dropout=0.1 --model.generation.max_new_tokens=4 --trainer.logger=false"
)
_REFERENCE = ("--trainer.accelerator=cpu", "--trainer.precision=32-true", "--model.kernels=plain")
# The largest accepted relative difference from the reference run.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.05}


@dataclass(frozen=True)
class Finding:
    """One row of `doctor`'s table."""

    subject: str
    verdict: Literal["ok", "FAILED", "skipped", ""]  # empty for a plain fact
    detail: str


class _Failure(Exception):
    pass


@dataclass(frozen=True)
class _Result:
    learned: Tensor  # all of LoRA's B matrices, which start at zero
    validation_loss: float


@dataclass(frozen=True)
class Trials:
    folder: Path
    accelerator: str
    devices: int
    precision: str | None
    kernels: KernelChoice

    def findings(self, strategies: Sequence[str]) -> Iterator[Finding]:
        try:
            yield from self._try_model("7B", alibi=False, strategies=())
            yield from self._try_model("13B", alibi=True, strategies=strategies)
        except _Failure as failure:
            yield Finding("CPU in fp32", "FAILED", str(failure))

    def _try_model(self, size: str, alibi: bool, strategies: Sequence[str]) -> Iterator[Finding]:
        model = _write_tiny_model(self.folder / size, alibi)
        reference = self._fit(model, "reference", _REFERENCE, ranks=1)
        yield self._trial(f"tiny {size}, one process", model, reference, None, ranks=1)
        for strategy in strategies:
            multiple = _DEVICES.get(strategy, 1)
            if not (ranks := self.devices - self.devices % multiple):
                yield Finding(strategy, "skipped", f"it needs --devices {multiple}")
            elif strategy.startswith("zero") and not find_spec("deepspeed"):
                yield Finding(strategy, "skipped", "DeepSpeed is not installed")
            else:
                yield self._trial(f"{strategy} on {ranks}", model, reference, strategy, ranks)

    def _trial(
        self, subject: str, model: Path, reference: _Result, strategy: str | None, ranks: int
    ) -> Finding:
        arguments = [f"--trainer.accelerator={self.accelerator}", f"--model.kernels={self.kernels}"]
        if self.precision:
            arguments.append(f"--trainer.precision={self.precision}")
        if strategy:
            arguments += [f"--config={name}" for name in strategy.split("+")]
        if strategy == "hsdp":  # on one node, its default would be the same as FSDP
            arguments.append(f"--trainer.strategy.shard={ranks // 2}")
        try:
            result = self._fit(model, strategy or "alone", arguments, ranks)
        except _Failure as failure:
            return Finding(subject, "FAILED", str(failure))
        adapter = float((result.learned - reference.learned).norm() / reference.learned.norm())
        loss = abs(result.validation_loss / reference.validation_loss - 1)
        tolerance = _TOLERANCE[dtype_of(self.precision, self.accelerator)]
        close = adapter <= tolerance and loss <= tolerance
        detail = f"differs from CPU fp32 by {adapter:.1e} in the adapter, {loss:.1e} in the loss"
        return Finding(subject, "ok" if close else "FAILED", detail)

    def _fit(self, model: Path, name: str, arguments: Sequence[str], ranks: int) -> _Result:
        run = Run(self.folder / f"{model.name}-{name}")
        log = self.folder / f"{run.path.name}.log"
        command = ["fit", *arguments, *_JOB, f"--model.name_or_path={model}", f"--run={run.path}"]
        if problem := processes.run(command, ranks, log):
            raise _Failure(problem)
        tensors = sorted(run.read_weights().tensors.items())
        learned = torch.cat([tensor.flatten() for key, tensor in tensors if ".lora_B." in key])
        return _Result(learned, json.loads(run.results_file.read_bytes())["val/loss"])

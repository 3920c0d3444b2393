"""`lit_sft export`."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import torch

from lit_sft.console import print_table
from lit_sft.errors import Interrupted
from lit_sft.export import card, checks, companions, folder, llama, merging, weights
from lit_sft.models.building import build_tuned
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.source import load_config
from lit_sft.storage.tuned import Tuned

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def export(
    *,
    out: str,
    run: str | None = None,
    format: Literal["merged", "llama"] = "merged",
    dtype: Literal["float32", "bfloat16", "float16", "fp32", "bf16", "fp16"] | None = None,
    ckpt_path: str | None = None,
) -> None:
    """Write a run as a model that stands alone, with any adapter merged in, and check the result.

    Args:
        out: A new or empty folder.
        run: The run's folder. By default the latest.
        format: merged keeps the base model's layout. llama makes a Baichuan2-7B a plain Llama.
        dtype: By default that of the base model's files.
        ckpt_path: best, last or a file, in place of what the run has last saved.
    """
    target = Path(out).expanduser().resolve()
    folder.require_empty(target)
    tuned = Tuned.open(run, ckpt_path)
    name, trained = tuned.base.source, tuned.trained

    def build() -> CausalLM:
        return build_tuned(name, trained, quantize=tuned.quantization)

    source, form = load_config(name), tuned.chat_format()
    config = (
        llama.config(source) if format == "llama" else companions.read_json(name, "config.json")
    )
    kind = _DTYPES.get(dtype or "", dtype) or str(source.dtype or "float32").removeprefix("torch.")
    with _signals_as_errors(), folder.staged(target) as scratch:
        # The small files go first, so that a fault in one shows before the weights are read.
        lm = build()
        companions.config(config, lm, kind, scratch)
        companions.tokenizer(name, form, tuned.thinks, scratch, as_llama=format == "llama")
        companions.generation_config(name, form, tuned.generation, scratch)
        companions.licences_and_processors(name, scratch)
        merged = merging.merged(lm, trained.tensors)
        file_dtype = getattr(torch, kind)
        if format == "llama":
            weights.write_as_llama(merged, file_dtype, scratch)
        else:
            weights.write_as_base(merged, lm.loader, file_dtype, keeps_fp32=not dtype, out=scratch)
            checks.against_base(scratch, name, lm.loader.vocabulary, lm.loader.untied)
        checks.against_class(scratch, name)
        drift = checks.against_run(scratch, build(), trained, form, tuned.thinks, kind)
        card.write(tuned, drift, scratch)
    print_table("Drift from the run", ["", kind], drift.items())
    print(f"Exported to {out}")


@contextmanager
def _signals_as_errors() -> Iterator[None]:
    """By default these end the process at once, which would leave the hidden copy behind."""

    def stop(number: int, _: object) -> None:
        raise Interrupted(
            f"Stopped by {signal.Signals(number).name}. Nothing was exported.", number
        )

    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    deadly = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in deadly:  # nohup has SIGHUP ignored, and so it stays
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in deadly:
            signal.signal(number, signal.SIG_DFL)

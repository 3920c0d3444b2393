"""`lit_sft export`."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch

from lit_sft.console import print_table
from lit_sft.errors import Interrupted, require
from lit_sft.export import card, checks, companions, folder, llama, merging, weights
from lit_sft.export.gguf import MODEL_FILE, metadata, modelfile, tensors
from lit_sft.models.building import build_model, build_tuned
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.full import Full
from lit_sft.models.source import context_length, load_config
from lit_sft.models.vocabulary import new_tokens_of
from lit_sft.storage.tuned import Tuned

Dtype = Literal["float32", "bfloat16", "float16", "fp32", "bf16", "fp16", "f32", "f16", "q8_0"]
_FULL_NAMES = {
    **dict.fromkeys(("fp32", "f32"), "float32"),
    **dict.fromkeys(("fp16", "f16"), "float16"),
    "bf16": "bfloat16",
}


def export(
    *,
    out: str,
    run: str | None = None,
    format: Literal["merged", "llama", "gguf"] = "merged",
    dtype: Dtype | None = None,
    ckpt_path: str | None = None,
) -> None:
    """Write a run as a model that stands alone, with any adapter merged in, and check the result.

    Args:
        out: A new or empty folder.
        run: The run's folder. By default the latest.
        format: merged keeps the base model's layout. llama makes a Baichuan2-7B a plain Llama.
            gguf is a Baichuan2 for llama.cpp and Ollama.
        dtype: By default that of the base model's files. q8_0 is for gguf only.
        ckpt_path: best, last or a file, in place of what the run has last saved.
    """
    require(dtype != "q8_0" or format == "gguf", "--dtype q8_0 needs --format gguf. Add that.")
    target = Path(out).expanduser().resolve()
    folder.require_empty(target)
    tuned = Tuned.open(run, ckpt_path)
    stored = str(load_config(tuned.base.source).dtype or "float32").removeprefix("torch.")
    kind = _FULL_NAMES.get(dtype or "", dtype) or stored
    with _signals_as_errors(), folder.staged(target) as scratch:
        companions.licences_and_processors(tuned.base.source, scratch)
        if format == "gguf":
            drift = _write_gguf(tuned, kind, scratch)
        else:
            drift = _write_safetensors(tuned, kind, scratch, format == "llama", not dtype)
        card.write_for_export(tuned, drift, "gguf" if format == "gguf" else "transformers", scratch)
    print_table("Drift from the run", ["", kind], drift.items())
    print(f"Exported to {out}")


def _unloaded(tuned: Tuned) -> CausalLM:
    return build_tuned(tuned.base.source, tuned.trained, quantize=tuned.settings.quantization)


def _write_safetensors(
    tuned: Tuned, kind: str, out: Path, as_llama: bool, keeps_fp32: bool
) -> dict[str, Any]:
    """Returns the drift."""
    name, settings, form = tuned.base.source, tuned.settings, tuned.chat_format()
    # The small files go first, so that a fault in one shows before the weights are read.
    config = (
        llama.config(load_config(name)) if as_llama else companions.read_json(name, "config.json")
    )
    lm = _unloaded(tuned)
    companions.config(config, lm, kind, out)
    companions.tokenizer(name, form, settings.thinks, out, as_llama)
    companions.generation_config(name, form, settings.generation, out)
    settings.for_whole_model().write(out)

    merged = merging.merged(lm, tuned.trained.tensors)
    if as_llama:
        weights.write_as_llama(merged, getattr(torch, kind), out)
    else:
        weights.write_as_base(merged, lm.loader, getattr(torch, kind), keeps_fp32, out)
        checks.against_base(out, name, lm.loader.vocabulary, lm.loader.untied)
    checks.against_class(out, name)
    return checks.against_run(out, _unloaded(tuned), tuned.trained, form, settings.thinks, kind)


def _write_gguf(tuned: Tuned, kind: str, out: Path) -> dict[str, Any]:
    """Returns the drift."""
    name, trained, form = tuned.base.source, tuned.trained, tuned.chat_format()
    metadata.check(load_config(name))
    lm = _unloaded(tuned)
    modelfile.write(form, tuned.settings, context_length(lm.config), out)
    merged = merging.merged(lm, trained.tensors)
    tensors.write(merged, lm.config, form, tuned.settings, kind, out / MODEL_FILE)

    written = build_model(name, Full(), new_tokens=new_tokens_of(trained.config), trains=False)
    written.loader.prefer(tensors.read(out / MODEL_FILE, merged.layout, lm.config))
    return checks.logit_drift(written, _unloaded(tuned), trained, form, kind)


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

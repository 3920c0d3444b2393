"""`lit_sft export`: writing a run as a standalone model, and checking the result."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from lit_sft.console import log, print_table
from lit_sft.data.chat.format import ChatFormat
from lit_sft.errors import Interrupted, require
from lit_sft.export import checks, companions, folder, gguf, llama, model_card, weights
from lit_sft.export.checks import Fidelity, ReferenceLogits, build_unloaded
from lit_sft.export.weights import Overflow
from lit_sft.models.build import ModelSpec, build_model
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.pretrained.source import context_length, load_config
from lit_sft.models.pretrained.vocabulary import new_tokens_of
from lit_sft.models.tuning.full import Full
from lit_sft.storage.run.best import read_validations
from lit_sft.storage.run.model import RunModel

Dtype = Literal["float32", "bfloat16", "float16", "fp32", "bf16", "fp16", "f32", "f16", "q8_0"]
_PRECISIONS = {"float16": "16-mixed", "float32": "32-true"}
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
    """Write a run as a standalone model, with any adapter merged in, and check the result.

    Args:
        out: A new or empty folder.
        run: The run's folder. By default the latest.
        format: merged keeps the base model's architecture. llama turns a Baichuan2-7B into a
            plain Llama. gguf converts a Baichuan2 for llama.cpp and Ollama.
        dtype: By default the base model's, or a more precise one if that would keep under 90% of
            the tuning's effect on the logits. q8_0 is for gguf only.
        ckpt_path: Use this checkpoint (best, last or a file), and not the run's final weights.
    """
    require(dtype != "q8_0" or format == "gguf", "--dtype q8_0 needs --format gguf. Add that.")
    target = Path(out).expanduser().resolve()
    folder.require_empty(target)
    tuned = RunModel.open(run, ckpt_path)
    tuned.weights.check_complete()
    chat_format = tuned.chat_format()
    requested_dtype = _FULL_NAMES.get(dtype or "", dtype)
    as_llama = format == "llama"
    if format == "gguf":
        gguf.check_supported(load_config(tuned.base.source))
    elif as_llama:
        llama.config(load_config(tuned.base.source))  # refuses other models

    with _signals_as_errors(), folder.staged(target) as scratch:
        # Write the small files first, so that their errors show before the weights are read.
        companions.copy_licences_and_processors(tuned.base.source, scratch)
        if format == "gguf":
            context = context_length(load_config(tuned.base.source))
            gguf.write_modelfile(chat_format, tuned.settings, context, scratch)
            write = partial(_write_gguf, tuned, chat_format, scratch)
        else:
            _write_companions(tuned, chat_format, scratch, as_llama)
            write = partial(_write_safetensors, tuned, scratch, as_llama, not requested_dtype)
        reference = ReferenceLogits(tuned, checks.probe_ids(chat_format))
        if requested_dtype:
            result = reference.compare(write(requested_dtype), requested_dtype)
        else:
            result = _write_in_default_dtype(write, reference)
        require(
            result.is_same_model,
            f"The exported model's logits are off by {result.drift:.3g}, so nothing was written. "
            "Leave --dtype out, or serve the run's own adapter/ or model/.",
        )
        if format != "gguf":
            # Record the precision, or `serve` would round a more precise export to bf16 on a GPU.
            precision = None if requested_dtype else _PRECISIONS.get(result.dtype)
            replace(tuned.settings.for_standalone_model(), precision=precision).write(scratch)
        library = "gguf" if format == "gguf" else "transformers"
        figures = {"dtype": result.dtype} | result.figures()
        model_card.write_for_export(tuned, figures, library, scratch)

    print_table("Drift from the run", ["", result.dtype], result.figures().items())
    if requested_dtype:
        _warn_about_requested_dtype(result, reference)
    _show_better_step(tuned)
    print(f"Exported to {out}")


def _write_in_default_dtype(
    write: Callable[[str], CausalLM], reference: ReferenceLogits
) -> Fidelity:
    """Export in ever more precise dtypes, until the tuning's effect survives the rounding."""
    *half_dtypes, exact = reference.dtypes()
    for dtype in half_dtypes:
        try:
            result = reference.compare(write(dtype), dtype)
        except Overflow:
            log.info(f"A weight is too large for {dtype}. Trying a more precise dtype.")
            continue
        if result.keeps_tuning and result.is_same_model:
            return result
        log.info(
            f"{dtype} keeps {result.kept:.0%} of the tuning's effect, and changes a logit by "
            f"{result.drift:.3g}. Trying a more precise dtype."
        )
    return reference.compare(write(exact), exact)


def _warn_about_requested_dtype(result: Fidelity, reference: ReferenceLogits) -> None:
    advice = "Leave --dtype out, and a suitable one is chosen."
    if not result.keeps_tuning and result.dtype != "float32":
        log.warning(f"{result.dtype} keeps {result.kept:.0%} of this run's effect. {advice}")
    if result.dtype == "float16" and reference.overflows_in_fp16:
        log.warning(f"This model overflows if it is run in float16. {advice}")


def _show_better_step(tuned: RunModel) -> None:
    """Tell the user if a step other than the exported one validated best."""
    step = tuned.weights.provenance.step if tuned.weights.provenance else None
    best, scores = read_validations(tuned.run)
    if step is None or best == step or best not in scores:
        return
    exported = {name: f"{value:.4g}" for name, value in scores.get(step, {}).items()}
    rows = [(name, f"{value:.4g}", exported.get(name, "-")) for name, value in scores[best].items()]
    print_table("Validation scores", ["", f"step {best} (best)", f"step {step} (exported)"], rows)
    if tuned.run.best_checkpoint.exists():
        print(f"Step {best} validated best. To export it, pass --ckpt_path best.")


def _write_companions(tuned: RunModel, chat_format: ChatFormat, out: Path, as_llama: bool) -> None:
    settings, lm = tuned.settings, build_unloaded(tuned)
    companions.write_tokenizer(lm, chat_format, settings, out, as_llama)
    companions.write_generation_config(tuned.base.source, chat_format, settings.generation, out)
    # The tokenizer needs a config to load. The config's real dtype is set with the weights.
    companions.write_config(_config_values(tuned, as_llama), lm, "float32", out)
    checks.check_prompt(out, chat_format, settings, lm.loader.vocabulary.tokens)


def _config_values(tuned: RunModel, as_llama: bool) -> dict[str, Any]:
    if as_llama:
        return llama.config(load_config(tuned.base.source))
    return companions.read_json(tuned.base.source, "config.json")


def _write_safetensors(
    tuned: RunModel, out: Path, as_llama: bool, keeps_fp32: bool, dtype: str
) -> CausalLM:
    """Return an empty model that loads from the written files."""
    for path in out.glob("model*.safetensors*"):  # left by an earlier dtype
        path.unlink()
    name, lm = tuned.base.source, build_unloaded(tuned)
    companions.write_config(_config_values(tuned, as_llama), lm, dtype, out)
    merged = weights.merged(lm, tuned.weights.tensors)
    if as_llama:
        weights.write_as_llama(merged, getattr(torch, dtype), out)
    else:
        weights.write_as_base(merged, lm.loader, getattr(torch, dtype), keeps_fp32, out)
        checks.check_layout(out, name, lm.loader.vocabulary, lm.loader.untied)
    checks.check_loads_in_transformers(out, name)
    return build_model(ModelSpec(str(out), Full()), trains=False)


def _write_gguf(tuned: RunModel, chat_format: ChatFormat, out: Path, dtype: str) -> CausalLM:
    """Return an empty model that loads from the written file."""
    lm, trained = build_unloaded(tuned), tuned.weights
    merged = weights.merged(lm, trained.tensors)
    gguf.write(merged, lm.config, chat_format, tuned.settings, dtype, out / gguf.MODEL_FILE)
    new_tokens = new_tokens_of(trained.config)
    written = build_model(ModelSpec(tuned.base.source, Full(), new_tokens), trains=False)
    written.loader.prefer(gguf.read(out / gguf.MODEL_FILE, merged.layout, lm.config))
    return written


@contextmanager
def _signals_as_errors() -> Iterator[None]:
    """Raise on SIGTERM and SIGHUP, whose default action would leave the staging folder behind."""

    def stop(number: int, _: object) -> None:
        raise Interrupted(
            f"Stopped by {signal.Signals(number).name}. Nothing was exported.", number
        )

    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    unhandled = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in unhandled:  # under nohup, SIGHUP stays ignored
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)

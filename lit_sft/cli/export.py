"""`lit_sft export`."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch

from lit_sft.console import log, print_table
from lit_sft.data.chat.format import ChatFormat
from lit_sft.data.chat.template import with_fixed_date
from lit_sft.data.records import Message, Record
from lit_sft.errors import Interrupted, require
from lit_sft.export import card, companions, folder, llama, merging
from lit_sft.export.shards import write_shards
from lit_sft.models.building import build_model, build_tuned
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.lora import Lora
from lit_sft.models.source import load_config, load_tokenizer
from lit_sft.models.trained import Trained
from lit_sft.storage.tuned import Tuned

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_QUESTION = "为以下内容生成一个标题：\n大雨使 12 趟列车停运。Trains will run again at noon."
_PROBE = Record((Message.question(_QUESTION), Message.answer("大雨致列车停运 Rain stops trains")))
# As a share of the largest logit. Rounding stays far below this, and a wrong merge far above.
_MOST_DRIFT = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.25}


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
        companions.licences(name, scratch)
        layout, tensors = merging.layout(lm), merging.merged(lm, trained.tensors)
        if format == "llama":
            layout, tensors = llama.tensors(layout), llama.tensors(tensors)
        write_shards(dict(layout), tensors, scratch, getattr(torch, kind))
        drift = _check(build(), trained, form, tuned.thinks, scratch, kind)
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


def _check(
    tuned: CausalLM, trained: Trained, form: ChatFormat, thinks: bool, out: Path, kind: str
) -> dict[str, Any]:
    exported = load_tokenizer(str(out))
    prompt = exported.apply_chat_template(
        [{"role": "user", "content": _QUESTION}],
        chat_template=with_fixed_date(exported.chat_template),
        add_generation_prompt=True,
        return_dict=False,
    )
    same_ids = prompt == form.prompt(_PROBE, thinks).ids
    if not same_ids:
        log.warning("The chat template does not give exactly the prompt that was trained on.")
    sample = next(form.answers(_PROBE))
    expected = merging.logits(tuned, sample.ids, trained.tensors)
    del tuned
    got = merging.logits(build_model(str(out), Lora(targets="all", dropout=0)), sample.ids)
    drift, largest = float((got - expected).abs().max()), float(expected.abs().max())
    require(
        drift <= _MOST_DRIFT[kind] * largest,
        f"The exported model's logits are off by {drift:.3g}, so nothing was written. Try --dtype "
        "float32, or serve the run's own adapter/ or model/.",
    )
    agreeing = int((got.argmax(-1) == expected.argmax(-1)).sum())
    return {
        "largest change of a logit": float(f"{drift:.3g}"),
        "largest logit": float(f"{largest:.3g}"),
        "same next token": f"{agreeing} of {len(got)}",
        "same prompt ids": same_ids,
    }

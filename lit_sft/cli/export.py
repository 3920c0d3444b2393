"""`lit_sft export`."""

import copy
import json
import os
import shutil
from pathlib import Path
from typing import Any, Literal

import torch

from lit_sft import files
from lit_sft.console import log, print_table
from lit_sft.data.records import Record
from lit_sft.data.templates import ChatFormat, chat_format
from lit_sft.errors import require
from lit_sft.export import companions, llama, merging
from lit_sft.export.shards import write_shards
from lit_sft.models.building import build_model
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.generation import Generation
from lit_sft.models.lora import Adapter, Lora
from lit_sft.models.source import load_config, load_tokenizer
from lit_sft.storage.run import Run

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_PROBE = Record(
    "为以下内容生成一个标题：",
    "大雨使 12 趟列车停运。Trains will run again at noon.",
    "大雨致列车停运 Rain stops trains",
)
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
    """Merge a run's adapter into its base model, and check the result.

    Args:
        out: A new or empty folder.
        run: The run's folder. By default the latest.
        format: merged keeps the base model's layout. llama makes a Baichuan2-7B a plain Llama.
        dtype: By default that of the base model's files.
        ckpt_path: best, last or a file, in place of the run's adapter.
    """
    found, target = Run.find(run), Path(out).expanduser().resolve()
    require(
        not target.exists() or (target.is_dir() and not any(target.iterdir())),
        f"{out} exists and is not empty. Remove it, or choose another --out.",
    )
    saved, adapter = found.config(), found.adapter(ckpt_path)
    name = found.base_model()
    log.info(f"Using the run {found.path}")

    def tuned() -> CausalLM:
        return build_model(name, Lora(dropout=0), adapter, quantize=saved["model"]["quantization"])

    source, form = load_config(name), chat_format(load_tokenizer(name))
    config = (
        llama.config(source) if format == "llama" else companions.read_json(name, "config.json")
    )
    kind = _DTYPES.get(dtype or "", dtype) or str(source.dtype or "float32").removeprefix("torch.")
    config["torch_dtype"] = kind
    if "dtype" in config:  # its newer name
        config["dtype"] = kind
    # Written beside its place and moved there at the end, so that a folder that exists is whole.
    scratch = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    scratch.mkdir(parents=True)
    try:
        lm = tuned()
        layout, tensors = merging.layout(lm), merging.merged(lm, adapter.tensors)
        if format == "llama":
            layout, tensors = llama.tensors(layout), llama.tensors(tensors)
        write_shards(dict(layout), tensors, scratch, getattr(torch, kind))
        files.write_json(scratch / "config.json", config)
        _write_tokenizer(name, config["model_type"], form, scratch)
        companions.generation_config(
            name, form, Generation(**saved["model"]["generation"]), scratch
        )
        drift = _check(tuned(), adapter, form, scratch, kind)
        facts = {
            "LoRA": {key: adapter.config[key] for key in ("r", "lora_alpha", "target_modules")}
        }
        scores = _scores(found, adapter.origin)
        companions.card(name, saved, facts | scores | {"against base plus adapter": drift}, scratch)
        scratch.replace(target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    print_table("Drift from base plus adapter", ["", kind], drift.items())
    print(f"Exported to {out}")


def _write_tokenizer(name: str, model_type: str, form: ChatFormat, out: Path) -> None:
    if model_type == "baichuan":
        companions.published_tokenizer(name, form, out)
    elif hasattr(form.tokenizer, "role_tokens"):
        llama.tokenizer(form.tokenizer).save_pretrained(out)
    else:
        tokenizer = copy.copy(form.tokenizer)
        tokenizer.chat_template = form.template
        if "enable_thinking" in form.template:  # it was tuned with thinking off
            tokenizer.chat_template = "{% set enable_thinking = false %}" + form.template
        tokenizer.save_pretrained(out)


def _check(
    tuned: CausalLM, adapter: Adapter, form: ChatFormat, folder: Path, kind: str
) -> dict[str, Any]:
    sample = form.encode(_PROBE)
    prompt = load_tokenizer(str(folder)).apply_chat_template(
        [{"role": "user", "content": _PROBE.question}],
        add_generation_prompt=True,
        return_dict=False,
    )
    same_ids = prompt == sample.ids[: sample.prompt_length]
    if not same_ids:
        log.warning("The chat template does not give exactly the prompt that was trained on.")
    expected = merging.logits(tuned, sample.ids, adapter.tensors)
    del tuned
    got = merging.logits(build_model(str(folder), Lora(targets="all", dropout=0)), sample.ids)
    drift, largest = float((got - expected).abs().max()), float(expected.abs().max())
    require(
        drift <= _MOST_DRIFT[kind] * largest,
        f"The merged model's logits are off by {drift:.3g}, so nothing was written. Try --dtype "
        "float32, or serve the base model with the run's adapter/.",
    )
    agreeing = int((got.argmax(-1) == expected.argmax(-1)).sum())
    return {
        "largest change of a logit": float(f"{drift:.3g}"),
        "largest logit": float(f"{largest:.3g}"),
        "same next token": f"{agreeing} of {len(got)}",
        "same prompt ids": same_ids,
    }


def _scores(run: Run, origin: str) -> dict[str, Any]:
    """The run's test scores, if they are this adapter's."""
    path = run.path / "test/predict_results.json"
    results = json.loads(path.read_bytes()) if path.exists() else {}
    if Path(results.get("adapter") or "").parts[-2:] != Path(origin).parts[-2:]:
        return {}
    names = ("samples", "rouge-1", "rouge-2", "rouge-l", "bleu-4")
    return {"test": {name: results.get(f"predict_{name}") for name in names}}

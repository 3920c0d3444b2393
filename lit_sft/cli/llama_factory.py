"""What each of LLaMA-Factory's options means here."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from lit_sft.errors import UserError, require


def _flag(value: Any) -> bool:
    return str(value).lower() in ("true", "yes", "1")


def _names(value: Any) -> list[str]:
    return [str(name).strip() for name in (value if isinstance(value, list) else value.split(","))]


# Their option: our key, its type, and their default where that differs from ours.
_DIRECT: dict[str, tuple[str, Callable[[Any], Any], Any]] = {
    "seed": ("seed_everything", int, None),
    "model_revision": ("model.revision", str, None),
    "learning_rate": ("model.learning_rate", float, 5e-5),
    "weight_decay": ("model.weight_decay", float, None),
    "warmup_ratio": ("model.warmup_steps", float, None),
    "max_new_tokens": ("model.generation.max_new_tokens", int, None),
    "num_beams": ("model.generation.num_beams", int, None),
    "length_penalty": ("model.generation.length_penalty", float, None),
    "repetition_penalty": ("model.generation.repetition_penalty", float, None),
    "max_samples": ("data.max_samples", int, None),
    "val_size": ("data.val_size", float, 0),
    "save_steps": ("checkpoint.every_n_train_steps", int, None),
    "save_total_limit": ("checkpoint.save_top_k", int, None),
    "max_steps": ("trainer.max_steps", int, None),
    "max_grad_norm": ("trainer.gradient_clip_val", float, None),
    "logging_steps": ("trainer.log_every_n_steps", int, None),
}
_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output"}
_COLUMNS |= {name: name for name in ("history", "system", "messages")}
_SCHEDULES = {name: name for name in ("cosine", "linear", "constant")}
_SCHEDULES["constant_with_warmup"] = "constant"
# Only releases up to late 2023 had these, and their defaults differ.
_EARLY = ("resume_lora_training", "checkpoint_dir", "max_source_length")
_WHY_NOT = {
    "output_dir": "a run gets a new folder under logs/, or the one named with --run",
    "overwrite_cache": "the cache is keyed by content",
    "flash_attn": "flash attention is used wherever the device has it",
    "template": "the model's own chat format is used",
    "packing": "records are always packed, with no effect on the result",
    "gradient_checkpointing": "model.recompute is chosen by the memory that there is",
}


class Translation:
    def __init__(self, options: dict[str, Any], folder: Path, devices: int | None) -> None:
        self.left = {key: value for key, value in options.items() if value is not None}
        self.early = any(key in options for key in _EARLY)
        self.folder, self.devices = folder, devices
        self.flat: dict[str, Any] = {}
        self.notes: list[str] = []

    def take(self, name: str, kind: Callable[[Any], Any] = str, default: Any = None) -> Any:
        if name not in self.left:
            return default
        value = self.left.pop(name)
        try:
            return kind(value)
        except (ValueError, TypeError, AttributeError) as error:
            raise UserError(f"{name} is {value!r}, which makes no sense. Correct it.") from error

    def config(self) -> dict[str, Any]:
        for name, only in (("stage", "sft"), ("finetuning_type", "lora")):
            value = self.take(name, default=only)
            require(value == only, f"{name} is {value}, but lit_sft does only {only}.")
        self._model()
        self._data()
        for name, (key, kind, default) in _DIRECT.items():
            self.flat[key] = self.take(name, kind, default)
        self._schedule()
        self._devices()
        for name in ("do_train", "do_eval", "do_predict", "predict_with_generate", "plot_loss"):
            self.take(name)  # the command replaces the first three; the others are always on
        for name, value in self.left.items():
            why = _WHY_NOT.get(name, "lit_sft has no such option")
            self.notes.append(f"Not carried over: {name} = {value}; {why}.")
        chosen = {key: value for key, value in self.flat.items() if value is not None}
        return Namespace(chosen).as_dict()

    def _find(self, name: str) -> Path:
        """Their paths start at their checkout, which is the working folder or the file's."""
        beside = self.folder / name
        return beside if beside.exists() and not Path(name).exists() else Path(name)

    def _model(self) -> None:
        flat, take = self.flat, self.take
        flat["model.name_or_path"] = take("model_name_or_path")
        require(flat["model.name_or_path"], "There is no model_name_or_path. Add it.")
        if self.left.get("template") == "baichuan2":
            take("template")
        fresh = take("create_new_adapter", _flag) or not take("resume_lora_training", _flag, True)
        adapters = take("adapter_name_or_path", _names) or take("checkpoint_dir", _names, [])
        if len(adapters) > 1 or (adapters and fresh):
            self.notes.append(
                f"Not carried over: the adapters {', '.join(adapters)}, which would be merged "
                "into the model. Merge them first, and give the result as the model."
            )
        elif adapters:
            flat["model.adapter"] = str(self._find(adapters[0]))
        rank = take("lora_rank", int, 8)
        if "lora_alpha" not in self.left and "model.adapter" not in flat:
            self.notes.append(
                f"lora_alpha is not given. {32 if self.early else 2 * rank} is taken, the "
                f"default of LLaMA-Factory {'until' if self.early else 'since'} late 2023."
            )
        shape = {
            "rank": rank,
            "alpha": take("lora_alpha", float, 32 if self.early else 2 * rank),
            "targets": take("lora_target", _names, ["all"]),
            "use_rslora": take("use_rslora", _flag),
            "use_dora": take("use_dora", _flag),
        }
        if "model.adapter" not in flat:  # an adapter brings its own
            flat |= {f"model.lora.{key}": value for key, value in shape.items()}
        flat["model.lora.dropout"] = take("lora_dropout", float, 0.1 if self.early else 0.0)
        if str(self.left.get("quantization_bit")) == "4":
            take("quantization_bit")
            flat["model.quantization"] = "nf4"
        if take("do_sample", _flag, any(key in self.left for key in ("temperature", "top_p"))):
            flat["model.generation.do_sample"] = True
            for name, kind in (("temperature", float), ("top_p", float), ("top_k", int)):
                flat[f"model.generation.{name}"] = take(name, kind)

    def _data(self) -> None:
        folder = self._find(self.take("dataset_dir", default="data"))
        listing = folder / "dataset_info.json"
        listing = listing if listing.exists() else self.folder / listing.name
        try:
            info = json.loads(listing.read_bytes()) if listing.exists() else {}
        except ValueError as error:
            raise UserError(f"{listing} is not valid JSON: {error}. Mend it.") from error
        training = _flag(self.left.get("do_train", "do_predict" not in self.left))
        splits = {"dataset": "train", "eval_dataset": "val"}
        for name, split in splits.items():
            sources = [self._source(n, info, folder) for n in self.take(name, _names, [])]
            if sources:
                key = f"data.{split if training else 'test'}"
                self.flat[key] = sources[0] if len(sources) == 1 else sources
            if len(sources) > 1 and "max_samples" in self.left:
                self.notes.append("max_samples now limits all data sets together, not each.")
        parts = [self.take(f"max_{part}_length", int) for part in ("source", "target")]
        default = sum(n or 512 for n in parts) if self.early else 2048
        self.flat["data.max_length"] = self.take("cutoff_len", int, default)

    def _source(self, name: str, info: dict[str, Any], folder: Path) -> str:
        entry = dict(info.get(name, {}))
        columns = entry.pop("columns", None) or {}
        ours = {_COLUMNS[k]: v for k, v in columns.items() if v and _COLUMNS.get(k, v) != v}
        known = self.flat.setdefault("data.columns", ours or None)
        require(
            known == (ours or None),
            f"The data set {name} has other columns than the one before. Give them the same.",
        )
        if hub := entry.pop("hf_hub_url", None):
            source = f"hf://datasets/{hub}"
        else:
            if "file_name" not in entry:
                self.notes.append(f"No dataset_info.json gives a file for {name}. Check the guess.")
            source = str(folder / entry.pop("file_name", f"{name}.json"))
        lost = {*entry, *(key for key in columns if key not in _COLUMNS)}
        lost -= {"formatting", "file_sha1", "ms_hub_url", "om_hub_url"}
        if lost:
            self.notes.append(
                f"Not carried over from the data set {name}: {', '.join(sorted(lost))}."
            )
        return source

    def _schedule(self) -> None:
        flat, take = self.flat, self.take
        if (kind := self.left.get("lr_scheduler_type", "linear")) in _SCHEDULES:
            flat["model.lr_schedule"] = _SCHEDULES[take("lr_scheduler_type", default=kind)]
        flat["model.warmup_steps"] = take("warmup_steps", int) or flat["model.warmup_steps"]
        if str(self.left.get("optim")).startswith(("adamw_torch", "adamw_hf", "sgd")):
            flat["model.optimizer"] = "sgd" if take("optim") == "sgd" else "adamw"
        epochs = take("num_train_epochs", float, 3)
        if (flat["trainer.max_steps"] or 0) <= 0:
            flat["trainer.max_steps"], flat["trainer.max_epochs"] = None, math.ceil(epochs)
            if epochs % 1:
                self.notes.append(f"num_train_epochs = {epochs} is rounded up.")
        when = take("eval_strategy") or take("evaluation_strategy")
        if when == "steps" and float(self.left.get("eval_steps", 0)) >= 1:
            flat["trainer.val_check_interval"] = take("eval_steps", int)

    def _devices(self) -> None:
        flat, take = self.flat, self.take
        micro = take("per_device_train_batch_size", int, 8)
        accumulation = take("gradient_accumulation_steps", int, 1)
        flat["data.global_batch_size"] = total = micro * accumulation * (self.devices or 1)
        flat["data.micro_batch_size"] = micro
        self.notes.append(
            f"The global batch is {micro} × {accumulation} × {self.devices or 1} GPU(s) = {total}."
            + ("" if self.devices else " If it ran on more than one, pass --devices N.")
        )
        halves = {"fp16": "16-mixed", "bf16": "bf16-mixed", "pure_bf16": "bf16-mixed"}
        for name, precision in halves.items():
            if take(name, _flag):
                flat["trainer.precision"] = precision
        if "deepspeed" in self.left and "model.quantization" not in flat:
            self._deepspeed(self._find(take("deepspeed")))

    def _deepspeed(self, path: Path) -> None:
        try:
            stage = json.loads(path.read_bytes()).get("zero_optimization", {}).get("stage", 0)
            options = {"stage": stage, "config": str(path)}
        except (OSError, ValueError, AttributeError):
            self.notes.append(f"Not carried over: {path}, which cannot be read. ZeRO-2 is taken.")
            options = {"stage": 2}
        if options["stage"]:
            strategy = {"class_path": "lit_sft.parallel.DeepSpeed", "init_args": options}
            self.flat["trainer.strategy"] = strategy

"""`lit_sft migrate`: translating LLaMA-Factory's options into a config."""

import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace

from lit_sft.cli.llama_factory.data_sets import DataSets
from lit_sft.cli.llama_factory.objective import translate_objective
from lit_sft.cli.llama_factory.options import Options, flag, names
from lit_sft.cli.llama_factory.script import Script
from lit_sft.console import log
from lit_sft.errors import require


def migrate(file: str, devices: int | None = None) -> None:
    """Print the config for a LLaMA-Factory run. Options with no equivalent are named on stderr.

    Args:
        file: A file with the run's command line, or the run's YAML or JSON file.
        devices: The total number of GPUs that the run used, if the file does not say.
    """
    path = Path(file).expanduser()
    require(devices is None or devices > 0, f"--devices is {devices}. Give 1 or more.")
    translation = Translation(Script.read(path), path.parent, devices)
    print(yaml.safe_dump(translation.config(), allow_unicode=True, sort_keys=False), end="")
    for note in translation.notes:
        log.warning(note)


# Maps a LLaMA-Factory option to our key, its type, and LLaMA-Factory's default. The default is None
# where lit_sft's is the same.
_DIRECT: dict[str, tuple[str, Callable[[Any], Any], Any]] = {
    "seed": ("seed_everything", int, None),
    "model_revision": ("model.revision", str, None),
    "learning_rate": ("model.learning_rate", float, 5e-5),
    "weight_decay": ("model.weight_decay", float, None),
    "warmup_ratio": ("model.warmup_steps", float, 0),
    "length_penalty": ("model.generation.length_penalty", float, None),
    "repetition_penalty": ("model.generation.repetition_penalty", float, None),
    "mask_history": ("data.learn", lambda value: "last" if flag(value) else None, None),
    "enable_thinking": ("data.thinking", flag, None),
    "val_size": ("data.val_size", float, 0),
    "save_total_limit": ("checkpoint.save_top_k", int, -1),
    "max_steps": ("trainer.max_steps", int, None),
    "max_grad_norm": ("trainer.gradient_clip_val", float, None),
}
_SAMPLING = {"temperature": (float, 0.95), "top_p": (float, 0.7), "top_k": (int, 50)}
_SCHEDULES = {name: name for name in ("cosine", "linear", "constant")}
_SCHEDULES["constant_with_warmup"] = "constant"
# Only LLaMA-Factory's releases up to late 2023 had these options.
_EARLY_OPTIONS = ("resume_lora_training", "checkpoint_dir", "max_source_length")
_THINKING_TEMPLATE = re.compile(r"qwen3(?!.*nothink).*")
_WHY_DROPPED = {
    "output_dir": "a run gets a new folder under logs/, or the one named with --run",
    "overwrite_cache": "the cache is keyed by content",
    "flash_attn": "flash attention is used wherever the device has it",
    "template": "the model's own chat format is used",
    "tool_format": "the model's own chat format is used",
    "interleave_probs": "it has no effect on this run",
    "packing": "records are always packed, with no effect on the result",
    "gradient_checkpointing": "model.recompute is chosen from the available memory",
}


class Translation(Options):
    def __init__(self, script: Script, folder: Path, devices: int | None) -> None:
        super().__init__(script.options, folder)
        # LLaMA-Factory's defaults have changed over time. These two are all that the script tells
        # of its release: an early one is from 2023, and an old one from mid-2024 or before.
        self.is_early = any(key in script.options for key in _EARLY_OPTIONS)
        self.is_old = self.is_early or script.uses_train_bash
        self.devices = devices or script.devices
        self.flat: dict[str, Any] = {}  # our config, under dotted keys

    def config(self) -> dict[str, Any]:
        stage = self.take("stage", default="sft")
        require(
            stage in ("sft", "pt", "dpo", "kto"),
            f"stage is {stage}, but lit_sft does only sft, pt, dpo and kto.",
        )
        method = self.take("finetuning_type", default="lora")
        require(
            method in ("lora", "full", "freeze"),
            f"finetuning_type is {method}, but lit_sft does only lora, full and freeze.",
        )
        self._model()
        if method == "lora":
            self._lora()
        else:
            self._full(method)
        objective = translate_objective(self, stage, self.flat.get("model.adapter"))
        self.flat["model.objective"] = objective
        self._new_tokens()
        self._data(stage)
        for name, (key, kind, default) in _DIRECT.items():
            self.flat[key] = self.take(name, kind, default)
        self._generation()
        self._schedule()
        self._devices()
        for name in ("do_train", "do_eval", "do_predict", "predict_with_generate", "plot_loss"):
            self.take(name)  # the first three are commands here; the others are always on
        for name in self.left:  # omit the values, which may be secrets
            why = _WHY_DROPPED.get(name, "lit_sft has no such option")
            self.notes.append(f"Not carried over: {name}; {why}.")
        chosen = {key: value for key, value in self.flat.items() if value is not None}
        return Namespace(chosen).as_dict()

    def _take_or_guess(self, name: str, kind: type, guess: float, history: str) -> Any:
        if name not in self.left:
            self.notes.append(f"{name} is not given, and {guess} is a guess: {history}.")
        return self.take(name, kind, guess)

    def _model(self) -> None:
        flat, take = self.flat, self.take
        flat["model.name_or_path"] = take("model_name_or_path")
        require(flat["model.name_or_path"], "There is no model_name_or_path. Add it.")
        if self.left.get("template") == "baichuan2":
            take("template")
        if str(self.left.get("quantization_bit")) == "4":
            take("quantization_bit")
            flat["model.quantization"] = "nf4"

    def _generation(self) -> None:
        take = self.take
        settings = {
            "max_new_tokens": take("max_new_tokens", int, 512 if self.is_old else 1024),
            "num_beams": take("num_beams", int, formerly="eval_num_beams"),
        }
        sampling = {name: take(name, kind, default) for name, (kind, default) in _SAMPLING.items()}
        if "do_sample" not in self.left:
            self.notes.append(
                "Answers are sampled, as is LLaMA-Factory's default. For greedy decoding, remove "
                "do_sample, temperature, top_p and top_k from the config."
            )
        if take("do_sample", flag, True):
            settings |= {"do_sample": True, **sampling}
        self.flat |= {f"model.generation.{key}": value for key, value in settings.items()}

    def _lora(self) -> None:
        flat, take = self.flat, self.take
        fresh = take("create_new_adapter", flag) or not take("resume_lora_training", flag, True)
        adapters = take("adapter_name_or_path", names) or take("checkpoint_dir", names, [])
        require(
            len(adapters) <= (0 if fresh else 1),
            f"The run merges adapters into its model first ({', '.join(adapters)}), which lit_sft "
            "does not do. Merge them with LLaMA-Factory's export, and give the result as "
            "model_name_or_path in their place.",
        )
        if adapters:
            flat["model.adapter"] = str(self.find(adapters[0]))
        rank = take("lora_rank", int, 8)
        if self.is_old and "model.adapter" not in flat:
            history = "the default was 32 up to v0.2.2, and then twice the rank"
            guess = 32 if self.is_early else 2 * rank
            alpha = self._take_or_guess("lora_alpha", float, guess, history)
        else:
            alpha = take("lora_alpha", float, 2 * rank)
        shape = {
            "rank": rank,
            "alpha": alpha,
            "targets": take("lora_target", names, ["all"]),
            "use_rslora": take("use_rslora", flag),
            "use_dora": take("use_dora", flag),
            "modules_to_save": take("additional_target", names),
        }
        if "model.adapter" not in flat:  # an adapter has its own settings
            flat |= {f"model.lora.{key}": value for key, value in shape.items()}
        if self.is_old and not self.is_early:
            history = "the default was 0.1 up to v0.4.0, and then 0"
            dropout = self._take_or_guess("lora_dropout", float, 0.0, history)
        else:
            dropout = take("lora_dropout", float, 0.1 if self.is_early else 0.0)
        flat["model.lora.dropout"] = dropout

    def _full(self, method: str) -> None:
        self.flat["model.finetuning"] = "full"
        require(
            "model.quantization" not in self.flat,
            f"finetuning_type is {method}, which cannot train in 4 bits. Remove quantization_bit.",
        )
        if method == "freeze":
            self.flat["model.freeze"] = ["*", *(f"!{name}" for name in self._unfrozen())]

    def _unfrozen(self) -> list[str]:
        """The modules that train. A positive count means the last layers, a negative the first."""
        take = self.take
        require(
            not take("use_llama_pro", flag),
            "use_llama_pro trains layers that were inserted. Remove it, and then name those layers "
            "in model.freeze.",
        )
        count = take("freeze_trainable_layers", int, formerly="num_layer_trainable")
        modules = take("freeze_trainable_modules", names, formerly="name_module_trainable")
        if self.is_old and (count is None or modules is None):
            count = 3 if count is None else count
            modules = modules or ["mlp"]
            self.notes.append(
                f"It trains {', '.join(modules)} in {count} layers. That is a guess, by the "
                "defaults of the early releases."
            )
        count = 2 if count is None else count
        layers = range(-count, 0) if count > 0 else range(-count)
        endings = ["" if module == "all" else f".{module}" for module in modules or ["all"]]
        unfrozen = [f"layers.{layer}{ending}" for layer in layers for ending in endings]
        return unfrozen + take("freeze_extra_modules", names, [])

    def _new_tokens(self) -> None:
        special = self.take("add_special_tokens", names, [], formerly="new_special_tokens")
        if special:
            self.notes.append(
                f"{', '.join(special)} will be added as ordinary tokens, so answers show them."
            )
        if tokens := self.take("add_tokens", names, []) + special:
            self.take("resize_vocab")
            self.flat["model.new_tokens"] = tokens

    def _data(self, stage: str) -> None:
        require(
            not self.take("train_on_prompt", flag),
            "train_on_prompt learns the prompts too, and lit_sft learns only answers. Remove it.",
        )
        require(
            not self.take("default_system"),
            "lit_sft has no default_system, so the prompts would differ. Remove it, and give the "
            "records a `system` field with that text.",
        )
        if _THINKING_TEMPLATE.fullmatch(str(self.left.get("template"))):
            self.left.setdefault("enable_thinking", True)
        config = DataSets(self, stage).config()
        self.flat |= {f"data.{key}": value for key, value in config.items()}
        if stage == "pt":
            self.notes.append(
                "Documents are not joined into blocks here: each is a record, or several if it is "
                "long, and a .txt file is one document. So a step may have fewer tokens."
            )
        if self.is_old:
            parts = [self.take(f"max_{part}_length", int, 512) for part in ("source", "target")]
            length = self.take("cutoff_len", int, sum(parts))
        else:
            history = "the default was 1024 until late 2024, and then 2048"
            length = self._take_or_guess("cutoff_len", int, 2048, history)
        self.flat["data.max_length"] = length

    def _schedule(self) -> None:
        flat, take = self.flat, self.take
        kind = take("lr_scheduler_type", default="linear")
        require(
            kind in _SCHEDULES,
            f"lr_scheduler_type is {kind}, which lit_sft does not have. Change it to one of "
            f"{', '.join(_SCHEDULES)}.",
        )
        flat["model.lr_schedule"] = _SCHEDULES[kind]
        if warmup := take("warmup_steps", float):  # below 1 it is a fraction, in both tools
            flat["model.warmup_steps"] = warmup if warmup < 1 else int(warmup)
        if kind == "constant":  # transformers ignores the warm-up for this schedule
            flat["model.warmup_steps"] = 0
        if str(self.left.get("optim")).startswith(("adamw_torch", "adamw_hf", "sgd")):
            flat["model.optimizer"] = "sgd" if take("optim") == "sgd" else "adamw"
        epochs = take("num_train_epochs", float, 3)
        if (flat["trainer.max_steps"] or 0) <= 0:
            flat["trainer.max_steps"], flat["trainer.max_epochs"] = None, math.ceil(epochs)
            if epochs % 1:
                self.notes.append(f"num_train_epochs = {epochs} is rounded up.")
        flat["checkpoint.every_n_train_steps"] = self._interval("save_steps", 500)
        flat["trainer.log_every_n_steps"] = self._interval("logging_steps")
        if take("eval_strategy", formerly="evaluation_strategy") == "steps":
            flat["trainer.val_check_interval"] = self._interval("eval_steps") or None

    def _interval(self, name: str, default: int | None = None) -> int | None:
        steps = self.take(name, float, default)
        if steps and steps < 1:
            self.notes.append(f"Not carried over: {name} = {steps}; give steps, and not a share.")
            return None
        return None if steps is None else int(steps)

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
        precisions = {"fp16": "16-mixed", "bf16": "bf16-mixed", "pure_bf16": "bf16-mixed"}
        for name, precision in precisions.items():
            if take(name, flag):
                flat["trainer.precision"] = precision
        if "deepspeed" in self.left:
            self._deepspeed()

    def _deepspeed(self) -> None:
        # Inline settings can hold a monitoring service's API key, so never copy or show them.
        given = self.take("deepspeed")
        require(
            not given.lstrip().startswith("{"),
            "deepspeed holds the settings themselves. Save them as a JSON file, and give its path.",
        )
        path = self.find(given)
        try:
            stage = json.loads(path.read_bytes()).get("zero_optimization", {}).get("stage", 0)
            options = {"stage": stage, "config": str(path)}
        except (OSError, ValueError, AttributeError):
            self.notes.append(f"Not carried over: {path}, which cannot be read. Using ZeRO-2.")
            options = {"stage": 2}
        if options["stage"]:
            strategy = {"class_path": "lit_sft.parallel.DeepSpeed", "init_args": options}
            self.flat["trainer.strategy"] = strategy

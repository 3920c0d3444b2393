"""A run's tuned model, for commands that need no Trainer, such as `export` and `chat`."""

from dataclasses import dataclass
from typing import get_args

from lit_sft.console import log
from lit_sft.data.chat.format import ChatFormat
from lit_sft.errors import UserError, first_line, one_of
from lit_sft.models.chat_format import load_chat_format, template_of_old_run
from lit_sft.models.generation import Generation
from lit_sft.models.pretrained.fingerprint import Base
from lit_sft.models.pretrained.source import at_revision, load_config
from lit_sft.models.pretrained.vocabulary import new_tokens_of
from lit_sft.models.trained import TunedWeights
from lit_sft.ops.kernels import KernelChoice
from lit_sft.storage.run.folder import Run
from lit_sft.storage.run.settings import RunSettings, TrainingData


@dataclass
class RunModel:
    """Everything that is needed to build and prompt the model. Nothing is loaded yet."""

    run: Run
    weights: TunedWeights
    base: Base
    settings: RunSettings
    kernels: KernelChoice
    train_sources: list[str]

    def chat_format(self) -> ChatFormat:
        new_tokens = new_tokens_of(self.weights.config)
        return load_chat_format(self.base.source, self.settings.chat_template, new_tokens)

    @classmethod
    def open(cls, path: str | None, ckpt_path: str | None) -> "RunModel":
        """With no `path`, the run is the one that holds the checkpoint, or else the latest."""
        owner = Run.holding(ckpt_path) if ckpt_path not in (None, "last", "best") else None
        run = owner if owner and not path else Run.find(path)
        log.info(f"Using the run {run.path}")
        return cls.of(run, ckpt_path)

    @classmethod
    def of(cls, run: Run, ckpt_path: str | None = None) -> "RunModel":
        config = run.config()
        model, data = config["model"], config["data"]
        source = at_revision(model["name_or_path"], model["revision"])
        load_config(source)  # for a wrong folder, this gives the clearest error
        weights = run.read_weights(ckpt_path, source)
        try:
            train = TrainingData.of_config(data)
            generation = Generation(**model["generation"])
            settings = train.run_settings(weights.thinks, generation, model["quantization"])
            one_of(get_args(KernelChoice), "model", kernels=model["kernels"])
        except KeyError as error:
            raise UserError(f"{run.config_file} lacks the key {error}. Put it back.") from error
        except (TypeError, UserError) as error:
            raise UserError(f"Correct {run.config_file}: {first_line(error)}") from error
        if data.get("rules_version") == 1:
            settings.chat_template = template_of_old_run(source, settings.chat_template)
        base = Base(source)
        base.check_matches(weights)
        return cls(run, weights, base, settings, model["kernels"], train.sources)

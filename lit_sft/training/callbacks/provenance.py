"""Keeping track of what the trained values came from, and saying so in results."""

from typing import TYPE_CHECKING, Any

from lightning import pytorch as pl
from lightning.pytorch.callbacks import Callback

from lit_sft.data.sources import common_instruction
from lit_sft.models.trained import Provenance, TunedWeights
from lit_sft.storage.checkpoint import CheckpointDict
from lit_sft.storage.run.config_file import portable
from lit_sft.storage.run.settings import TrainingData
from lit_sft.training.model_holder import IN_MEMORY

if TYPE_CHECKING:
    from lit_sft.training.datamodule import SFTDataModule
    from lit_sft.training.module import SFTModule


class TrackProvenance(Callback):
    def on_load_checkpoint(
        self, _: pl.Trainer, module: "SFTModule", content: CheckpointDict
    ) -> None:
        module.training_data = TrainingData.of_checkpoint(content)

    def on_fit_start(self, _: pl.Trainer, module: "SFTModule") -> None:
        module.training_data = training_data_of(module.data)

    def on_train_batch_end(self, trainer: pl.Trainer, module: "SFTModule", *_: Any) -> None:
        tokens = module.data.splits["train"].notes.digest
        step, thinks = trainer.global_step, module.data.thinks
        module.note_step(Provenance(module.base.fingerprint, step, tokens, thinks))


def training_data_of(data: "SFTDataModule") -> TrainingData:
    sources = data.split_sources.named("train")
    template = data.format.template.source if data.chat_template else None
    paths = [source.path for source in sources]
    return TrainingData(paths, common_instruction(sources), template, data.thinking)


def describe(module: "SFTModule", trained: TunedWeights | None, split: str) -> dict[str, Any]:
    """The `provenance` of a file of results. Its `adapter` is any `trained` values."""
    samples = module.data.splits[split]
    return {
        "base": {
            "source": portable(module.source),
            "fingerprint": module.base.fingerprint,
            "quantization": module.quantization,
            "dtype": str(module.lm.dtype).removeprefix("torch."),
        },
        "adapter": _describe_trained(trained, module.origin or IN_MEMORY) if trained else None,
        "data": {
            "files": [{"source": path, "sha256": sha256} for path, sha256 in samples.files.items()],
            "records": len(samples),
            "tokens": samples.notes.digest,
        },
    }


def _describe_trained(trained: TunedWeights, origin: str) -> dict[str, Any]:
    provenance = trained.provenance
    return {
        "source": origin if origin == IN_MEMORY else portable(origin),
        "digest": trained.digest(),
        "step": provenance.step if provenance else None,
        "train_tokens": provenance.train_tokens if provenance else None,
    }

"""LoRA and full fine-tuning of Baichuan2 and other causal language models.

The public Python API is `__all__`, the classes of `lit_sft.objectives`, and the strategies in
`lit_sft.parallel` that configs name. Every other module is private, and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_sft.errors import UserError
    from lit_sft.inference.assistant import Assistant, Completion
    from lit_sft.metrics.text import CharacterRouge, ReferenceScores
    from lit_sft.models.baichuan2 import BaichuanConfig, BaichuanForCausalLM, BaichuanTokenizer
    from lit_sft.models.generation import Generation
    from lit_sft.models.nn.answers import Answers
    from lit_sft.models.tuning.lora import Lora
    from lit_sft.training.callbacks.checkpoints import RunCheckpoint
    from lit_sft.training.datamodule import SFTDataModule
    from lit_sft.training.evaluator import Prediction
    from lit_sft.training.module import SFTModule
    from lit_sft.training.trainer import Trainer

_MODULES = {
    "Answers": "models.nn.answers",
    "Assistant": "inference.assistant",
    "BaichuanConfig": "models.baichuan2",
    "BaichuanForCausalLM": "models.baichuan2",
    "BaichuanTokenizer": "models.baichuan2",
    "CharacterRouge": "metrics.text",
    "Completion": "inference.assistant",
    "Generation": "models.generation",
    "Lora": "models.tuning.lora",
    "Prediction": "training.evaluator",
    "ReferenceScores": "metrics.text",
    "RunCheckpoint": "training.callbacks.checkpoints",
    "SFTDataModule": "training.datamodule",
    "SFTModule": "training.module",
    "Trainer": "training.trainer",
    "UserError": "errors",
}
__all__ = [
    "Answers",
    "Assistant",
    "BaichuanConfig",
    "BaichuanForCausalLM",
    "BaichuanTokenizer",
    "CharacterRouge",
    "Completion",
    "Generation",
    "Lora",
    "Prediction",
    "ReferenceScores",
    "RunCheckpoint",
    "SFTDataModule",
    "SFTModule",
    "Trainer",
    "UserError",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `lit_sft --help` need not wait for torch."""
    if name not in _MODULES:
        raise AttributeError(f"module 'lit_sft' has no attribute {name!r}")
    return getattr(importlib.import_module(f"lit_sft.{_MODULES[name]}"), name)

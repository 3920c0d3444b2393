"""The `job` fixture's settings, as Python objects."""

from dataclasses import dataclass

import lightning

from lit_sft import Generation, SFTDataModule, SFTModule, Trainer


@dataclass
class PythonJob:
    name: str
    files: dict

    def module(self, kind=SFTModule, **options):
        usual = {"learning_rate": 0.002, "generation": Generation(max_new_tokens=5)}
        return kind(self.name, **usual | options)

    def data(self, **options):
        usual = {"max_length": 96, "global_batch_size": 8, "micro_batch_size": 2}
        given = self.files | options
        if not given.get("val") and "val_size" not in given:
            usual["val_size"] = 0
        return SFTDataModule(self.name, **self.files | usual | options)

    def ours(self, **options):
        return Trainer(**{"accelerator": "cpu", "max_epochs": 2} | options)

    def lightnings(self, **options):
        usual = {"accelerator": "cpu", "max_epochs": 2, "gradient_clip_val": 1.0}
        return lightning.Trainer(**usual | {"enable_progress_bar": False} | options)

    def fit(self, trainer="ours", module=None, ckpt_path=None, **options):
        trainer, module = getattr(self, trainer)(**options), module or self.module()
        trainer.fit(module, self.data(), ckpt_path=ckpt_path)
        return trainer, module

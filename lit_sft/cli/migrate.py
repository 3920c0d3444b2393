"""`lit_sft migrate`: from LLaMA-Factory's options to a config."""

from pathlib import Path

import yaml

from lit_sft.cli.llama_factory.script import Script
from lit_sft.cli.llama_factory.translation import Translation
from lit_sft.console import log, printable
from lit_sft.errors import require


def migrate(file: str, devices: int | None = None) -> None:
    """Print the config for a LLaMA-Factory run. What does not carry over is named on stderr.

    Args:
        file: Its command line, or its YAML or JSON file.
        devices: How many GPUs it ran on in all, if the file does not say.
    """
    path = Path(file).expanduser()
    require(devices is None or devices > 0, f"--devices is {devices}. Give 1 or more.")
    script = Script.read(path)
    script.devices = devices or script.devices
    translation = Translation(script, path.parent)
    print(yaml.safe_dump(translation.config(), allow_unicode=True, sort_keys=False), end="")
    for note in translation.notes:
        log.warning(printable(note))

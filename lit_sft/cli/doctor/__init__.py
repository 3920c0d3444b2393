"""The checks of `lit_sft doctor`. Each gives rows of its table."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    subject: str
    verdict: Literal["ok", "FAULT", "skipped", ""]  # the last is for a plain fact
    detail: str

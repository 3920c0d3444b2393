"""A process without lit_sft. For each line of a folder and token ids, it answers with logits."""

import json
import sys
from pathlib import Path

import torch
import transformers

for line in sys.stdin:
    folder, ids = json.loads(line)
    (name,) = json.loads(Path(folder, "config.json").read_bytes())["architectures"]
    model, report = getattr(transformers, name).from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not any(module.startswith("lit_sft") for module in sys.modules)
    problems = sorted(str(problem) for kind in report.values() for problem in kind)
    print(json.dumps([problems, model(torch.tensor([ids])).logits[0].tolist()]), flush=True)

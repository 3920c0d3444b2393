"""What the fork server of `launching` imports, once for all launches."""

import gc
import importlib
import io
import logging
import os
from contextlib import redirect_stdout, suppress

from lit_sft.cli.logging_setup import set_up_logging

gc.disable()  # as the program does while it imports
# What is launched from here never runs on a GPU, because a fork cannot use its parent's CUDA.
os.environ |= {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
set_up_logging()
logging.getLogger("lit_sft").handlers.clear()  # the program adds its own

from lit_sft.hub import offline  # noqa: E402

# The program, and what its libraries would import only at their first use.
NAMES = (
    *("lit_sft.cli.fit", "lit_sft.cli.evaluate", "tests.launching", "tests.e2e.faults"),
    *("deepspeed.runtime.zero.muon.muon_optimizer", "deepspeed.module_inject.auto_ep_layer"),
    *("peft.tuners.lora.bnb", "nltk.translate.bleu_score", "torch.utils.tensorboard"),
    *("lit_sft.cli.serve", "lit_sft.inference.server.app", "uvicorn"),
    "lit_sft.cli.export",
)
with offline():
    for name in NAMES:
        importlib.import_module(name)
# The first parser and the first plot fill their libraries' caches.
importlib.import_module("lit_sft.cli.parser").CLI("plan", [])
for command in ("fit", "test", "predict"):  # `memo` keeps these parsers
    with redirect_stdout(io.StringIO()), suppress(SystemExit):
        importlib.import_module("lit_sft.__main__").dispatch([command, "--help_all"])
importlib.import_module("lit_sft.training.callbacks.summary")._plot([1.0], {})
importlib.import_module("jieba").initialize()
# DeepSpeed makes this table on first use, and spends a second on asking the CPU what it can do.
dict(importlib.import_module("deepspeed").ops.__compatible_ops__)
# peft asks for this table, whose thousand patterns each launch would compile anew.
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping(
    "llama"
)
importlib.import_module("torch").set_num_threads(1)
gc.freeze()  # or each fork would spend a second on collecting, and so copying, all of this
gc.set_threshold(importlib.import_module("tests.launching").GC_THRESHOLD)
gc.enable()

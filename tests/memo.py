"""Remembers what every tiny job would compute again, which is about half of its time.

Each function that is wrapped here still runs once for each different input. Results are kept in a
folder that all processes of a test session share, or in the process if they cannot be stored.

Nothing is remembered or recalled:

- in a program that `Launcher.shell` or `Launcher.start` runs;
- in a test that uses `monkeypatch`, or in a process after `launching.replace`, since a patch may
  change what these functions return;
- in tests/memory and tests/ops, which test the trace and the check of kernels themselves.
"""

import copy
import hashlib
import io
import marshal
import os
import pickle
from contextlib import suppress
from functools import wraps
from pathlib import Path
from unittest.mock import patch

import torch
from jinja2.sandbox import ImmutableSandboxedEnvironment
from lightning.fabric.utilities import registry
from matplotlib.figure import Figure

from lit_sft.cli.parser import CLI
from lit_sft.memory import tracing
from lit_sft.models.nn.answers import Answers
from lit_sft.models.pretrained.files import WeightsFile
from lit_sft.ops import kernels

FOLDER = "LIT_SFT_TEST_MEMO"  # the environment variable that names the shared folder
enabled = True
_in_process = {}


def disable():
    """For the rest of this process, or until `patch.stopall`."""
    patch(f"{__name__}.enabled", False).start()


def _wrap(owner, name):
    """Replace a function with the decorated one, which gets the original as its first argument."""
    original = getattr(owner, name)

    def decorate(shortcut):
        @wraps(original)
        def wrapper(*args, **kwargs):
            return shortcut(original, *args, **kwargs) if enabled else original(*args, **kwargs)

        setattr(owner, name, wrapper)

    return decorate


def _shared(key, compute, codec=pickle):
    """The result of `compute()`, from any process that has met the same `repr(key)`."""
    if FOLDER not in os.environ:
        return compute()
    path = Path(os.environ[FOLDER], hashlib.sha256(repr(key).encode()).hexdigest())
    if path.exists():
        return codec.loads(path.read_bytes())
    result = compute()
    unfinished = path.with_suffix(f".{os.getpid()}")
    with suppress(OSError):  # some tests fill the disk
        unfinished.write_bytes(codec.dumps(result))
        unfinished.replace(path)
    return result


def _local(key, compute):
    if key not in _in_process:
        _in_process[key] = compute()
    return _in_process[key]


# Memory traces


@_wrap(tracing._TracedModel, "__init__")
def _describe_model(original, self, lm, dims, tracer):
    config = lm.config.to_dict() | {"_name_or_path": None}
    parameters = [(name, p.shape, p.dtype, p.requires_grad) for name, p in lm.named_parameters()]
    self.description = (
        (repr(lm), config, parameters, lm.four_bit, lm.kernels.choice),
        (dims.tensor, dims.context, dims.sequence, dims.casts_weights),
        (tracer.device, tracer.versions),
    )
    original(self, lm, dims, tracer)


@_wrap(tracing._TracedModel, "run")
def _trace(original, self, shape, loss, *options):
    if loss is not Answers.cross_entropy:  # a user's loss may depend on anything
        return original(self, shape, loss, *options)
    key = "trace", self.description, shape, options
    return _shared(key, lambda: original(self, shape, loss, *options))


# Building and checking a model


@_wrap(kernels, "_failure")
def _check_kernel(original, op, version, given):
    if version != "eager":  # the check of another version also compiles or activates it
        return original(op, version, given)
    key = "kernel", op, given.sizes, given.device, given.dtype
    return _shared(key, lambda: original(op, version, given))


@_wrap(WeightsFile, "_index_bin")
def _index_weights(original, self):
    def index():
        original(self)
        return self.layout, self._starts

    if self.path.stat().st_size < 1 << 20:  # a larger file takes longer to hash than to index
        key = "index", hashlib.sha1(self.path.read_bytes()).digest()
        self.layout, self._starts = _shared(key, index)
    else:
        original(self)


@_wrap(torch.nn.init, "_no_grad_normal_")
def _initialize_weight(original, tensor, *args, **kwargs):
    """A meta tensor has no values, and yet torch spends half a millisecond on drawing them."""
    return tensor if tensor.is_meta else original(tensor, *args, **kwargs)


@_wrap(ImmutableSandboxedEnvironment, "compile")
def _compile_chat_template(original, self, source):
    key = "template", source, sorted(self.extensions), self.trim_blocks, self.lstrip_blocks
    return _shared(key, lambda: original(self, source), marshal)


# The command line and the Trainer


@_wrap(CLI, "setup_parser")
def _set_up_parser(original, self, *args):
    def make():
        original(self, *args)
        defaults = self.parser.get_defaults()
        self.parser.get_defaults = lambda **_: copy.deepcopy(defaults)
        return self.parser

    if self.classes:  # which are imported from the working folder
        original(self, *args)
    else:
        self.parser = _local(("parser", repr(args)), make)


@_wrap(registry, "entry_points")
def _find_plugins(original, group):
    return _local(("plugins", group), lambda: original(group=group))


@_wrap(Figure, "savefig")
def _draw_loss_plot(original, self, file, **options):
    """No test looks at the picture, so every run's plot is set up, but only the first is drawn."""

    def draw():
        original(self, buffer := io.BytesIO(), **options)
        return buffer.getvalue()

    file.write(_shared("plot", draw))

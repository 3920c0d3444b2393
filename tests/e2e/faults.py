"""Callbacks that inject a fault into a running job, or note its state. A config can name them."""

import json
import os
import resource
import signal
import time
import weakref
from pathlib import Path
from unittest.mock import patch

import torch
from lightning.pytorch.callbacks import Callback

from lit_sft import files, lazy
from lit_sft.ops import fused
from tests.launching import replace


class Strike(Callback):
    """Send a signal to one rank, or to all, when a hook is called at a step."""

    def __init__(self, hook: str, step: int, name: str = "SIGKILL", rank: int = -1):
        def strike(trainer, *_, **__):
            if trainer.global_step == step and rank in (-1, trainer.global_rank):
                os.kill(os.getpid(), signal.Signals[name])

        setattr(self, hook, strike)


class Stop(Callback):
    """Ends training after a step. Unlike a kill, that needs no new processes."""

    def __init__(self, step: int):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            trainer.should_stop = True


class Pause(Callback):
    """When a hook is called at a step, note the first rank's process id and wait to be killed."""

    def __init__(self, hook: str, step: int = 0):
        def pause(trainer, *_, **__):
            if trainer.global_step == step and trainer.is_global_zero:
                files.write(Path("paused"), str(os.getpid()))
                time.sleep(120)

        setattr(self, hook, pause)


class Poison(Callback):
    """From a step on, make the hidden states or their gradient infinite."""

    def __init__(self, step: int, steps: int = 1000, gradient: bool = False):
        self.steps, self.gradient = range(step, step + steps), gradient

    def on_train_start(self, trainer, module):
        def poison(_module, _inputs, output):
            if trainer.global_step not in self.steps:
                return output
            if self.gradient and output.requires_grad:
                output.register_hook(lambda gradient: gradient * float("inf"))
            return output if self.gradient else output * float("inf")

        module.lm.decoder.norm.register_forward_hook(poison)


def callback(name, /, **options):
    """The arguments that add one of these."""
    given = [f"--trainer.callbacks.{key}={value}" for key, value in options.items()]
    return [f"--trainer.callbacks+={__name__}.{name}", *given]


def kill_while_writing(name, skip):
    """Die with a file of that name half written, after `skip` complete ones."""
    write, seen = Path.write_bytes, []

    def write_bytes(path, content):
        seen.extend([path] * (name in path.name))
        if len(seen) > skip:
            write(path, content[: len(content) // 2])
            os.kill(os.getpid(), signal.SIGKILL)
        return write(path, content)

    Path.write_bytes = write_bytes


def kill_while_saving(name):
    """Die once a full run's file of that name has some of its tensors."""
    checksum = lazy.checksum

    def checksum_or_die(tensor):
        if any(p.stat().st_size > 100_000 for p in Path().glob(f"*/checkpoints/.{name}.tmp")):
            os.kill(os.getpid(), signal.SIGKILL)
        return checksum(tensor)

    lazy.checksum = checksum_or_die


class OneOverflow(Callback):
    """Make one number of one rank's gradients infinite. Notes the updates and the loss scale."""

    def __init__(self, step: int):
        self.step = step

    def on_after_backward(self, trainer, module):
        if trainer.global_step == self.step and trainer.is_global_zero:
            gradient = module.lm.layers[0].input_layernorm.weight.grad
            getattr(gradient, "_local_tensor", gradient)[0] = float("inf")

    def on_train_end(self, trainer, module):
        state = trainer.strategy.read_optimizer(module.lm)
        figures = json.dumps([state.updates, state.loss_scale])
        Path(f"scale-{trainer.global_rank}.json").write_text(figures)


class Gathered(Callback):
    """Notes the bytes of this process's moments, and of the gathered tensors that it has
    held at once."""

    def on_train_end(self, trainer, module):
        living, most, read = weakref.WeakValueDictionary(), [0], lazy.ShardedTensors.gather

        def watched(tensors, name):
            tensor = read(tensors, name)
            living[id(tensor)] = tensor
            most.append(sum(held.nbytes for held in living.values()))
            return tensor

        with patch.object(lazy.ShardedTensors, "gather", watched):
            trainer.save_checkpoint("again.ckpt")
            module.save_model("again")
        states = trainer.optimizers[0].state.values()
        moments = sum(t.nbytes for state in states for key, t in state.items() if key != "step")
        figures = json.dumps({"moments": moments, "most_at_once": max(most)})
        Path(f"gathered-{trainer.global_rank}.json").write_text(figures)


class FullDisk(Callback):
    """From a step on, the system lets no file grow past 30 KB: an adapter fits, and no more."""

    def __init__(self, step: int):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            limit_file_size(30_000)


def limit_file_size(size):
    """As a full disk would, for each file on its own."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


class Greed(Callback):
    """Ask for more memory than there is."""

    def __init__(self, hook: str = "on_train_batch_start"):
        setattr(self, hook, lambda *_, **__: torch.empty(1 << 60, dtype=torch.uint8))


class Timeouts(Callback):
    """Notes the seconds that each of this job's process groups would wait."""

    def on_train_end(self, trainer, _):
        groups = torch.distributed.distributed_c10d._world.pg_map
        backends = (group._get_backend(torch.device("cpu")) for group in groups)
        seconds = [backend.options._timeout.total_seconds() for backend in backends]
        if trainer.is_global_zero:
            Path("timeouts.json").write_text(json.dumps(seconds))


def break_swiglu(rank=None):
    """Make its fast gradient 1% too large, on one rank or in every process."""
    right = fused._swiglu_backward
    if rank is None or os.environ["RANK"] == str(rank):
        replace(fused, "_swiglu_backward", lambda *args: tuple(1.01 * x for x in right(*args)))


class Kernels(Callback):
    """Notes the version of each op that this process runs, and bans compiling."""

    def on_train_start(self, trainer, module):
        torch.compiler.set_stance("fail_on_recompile")
        versions = json.dumps(module.lm.kernels.versions)
        Path(f"kernels-{trainer.global_rank}.json").write_text(versions)

    def teardown(self, *_, **__):
        torch.compiler.set_stance("default")


class Census(Callback):
    """Notes the frozen weights that this process holds, before training and after."""

    def __init__(self):
        self.counts = []

    def on_train_start(self, trainer, module):
        # RoPE's frequencies, and dropout's keys
        assert {buffer.dtype for buffer in module.lm.buffers()} == {torch.float32, torch.int32}
        frozen = (p for p in module.lm.parameters() if not p.requires_grad)
        own = [getattr(p, "ds_tensor", getattr(p, "_local_tensor", p)) for p in frozen]
        total = sum(float(tensor.double().abs().sum()) for tensor in own)
        self.counts.append({"bytes": sum(tensor.nbytes for tensor in own), "sum": total})
        Path(f"census-{trainer.global_rank}.json").write_text(json.dumps(self.counts))

    on_train_end = on_train_start


class Scarce(Callback):
    """From a step on, memory runs out in a pack of more than so many tokens, half-way through its
    forward or its backward pass. Under the recomputation named `enough`, it never does."""

    def __init__(
        self, tokens: int, step: int = 1, backward: bool = False, rank: int = -1, enough: str = ""
    ):
        self.tokens, self.step, self.backward = tokens, step, backward
        self.rank, self.enough, self.failures = rank, enough, 0

    def fail(self, *_):
        self.failures += 1
        raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB.")

    def on_train_start(self, trainer, module):
        def strike(norm, inputs, _output):
            is_due = trainer.global_step >= self.step and self.rank in (-1, trainer.global_rank)
            is_large = (
                inputs[0].size(1) > self.tokens
                and module.memory_plan.budget.recompute != self.enough
            )
            if not (norm.training and is_due and is_large):
                return
            if self.backward:
                inputs[0].register_hook(self.fail)
            else:
                self.fail()

        module.lm.layers[-1].input_layernorm.register_forward_hook(strike)


class Gathers(Callback):
    """Notes how many layers hold unsharded weights at a validation's end, and after."""

    def __init__(self):
        self.counts = []

    def on_validation_epoch_end(self, trainer, module):
        weights = [layer.mlp.down_proj.weight for layer in module.lm.layers]
        self.counts.append(sum(w.numel() > 0 and not hasattr(w, "to_local") for w in weights))
        Path(f"gathers-{trainer.global_rank}.json").write_text(json.dumps(self.counts))

    on_validation_end = on_validation_epoch_end


class Crowd(Callback):
    """Take all but a gigabyte of the GPU's free memory, once the budget has been chosen."""

    def on_train_start(self, trainer, module):
        free, _ = torch.cuda.mem_get_info(module.device)
        self.taken = torch.empty(free - 10**9, dtype=torch.uint8, device=module.device)

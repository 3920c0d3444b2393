"""Loading, a step and generation on a simulated device, each in a process of its own."""

import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator

from lit_sft import SFTDataModule, SFTModule, Trainer
from lit_sft.data.batches.loaders import Step
from lit_sft.inference.engine.sampling import Sampler
from lit_sft.models.generation import Generation
from lit_sft.models.tuning.lora import Lora
from lit_sft.ops import flash
from lit_sft.parallel import SingleDevice
from lit_sft.training import trainer_options
from tests import families, tiny
from tests.cases import spare
from tests.launching import call_apart, replace
from tests.models.test_sharing import SAMPLES

PACKS = [tiny.training_pack(samples) for samples in SAMPLES.values()]


def step_and_generate(path, files, options, device, waits=()):
    """What a step learns and what is then generated, and the waits so far at each pack's ends."""
    marks, gradients = [], []

    class Marked(SFTModule):
        def training_step(self, step, batch_idx):
            step = Step(PACKS, 0, 0, 60, 0, 0, repack=None).to(device)
            marks.append(len(waits))
            self.outputs = super().training_step(step, batch_idx)
            return self.outputs

        def on_after_backward(self):
            marks.append(len(waits))

        def on_before_optimizer_step(self, optimizer):
            gradients.extend(parameter.grad.cpu() for parameter in self.lm.trainable.values())

    module = Marked(path, lora=Lora(targets="all", dropout=0.2), **options)
    short = {"max_steps": 1, "logger": False, "enable_checkpointing": False}
    own = Trainer("cpu", SingleDevice(device), default_root_dir=files["root"], **short)
    own.fit(
        module,
        SFTDataModule(path, train=files["train"], max_length=96, global_batch_size=256, val_size=0),
    )
    lm = module.lm
    assert {tensor.device for tensor in (*lm.parameters(), *lm.buffers())} == {device}
    samples, stop = next(iter(SAMPLES.values())), [*range(0, 320, 16)]
    texts, losses = tiny.generate(lm.eval(), samples, Generation(40), stop, rows=2)
    return (module.outputs["mean_loss"], gradients, texts, losses.cpu()), marks, lm.kernels


def attend_by_offsets(query, key, value, cu_seq_q, cu_seq_k, *_, scale, window_size, **__):
    """The flash call, with no read of its offsets on the host. It knows no window."""
    queries, keys = (torch.arange(len(x), device=x.device)[:, None] for x in (query, key))
    spans = [(at >= ends[1:]).sum(1) for at, ends in ((queries, cu_seq_q), (keys, cu_seq_k))]
    own_key = queries + (cu_seq_k - cu_seq_q)[spans[0] + 1, None]
    unseen = (spans[0][:, None] != spans[1]) | (own_key < keys.T)
    key, value = (x.repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))
    scores = (torch.einsum("qhw,khw->hqk", query, key) * scale).masked_fill(unseen, -torch.inf)
    return torch.einsum("hqk,khw->qhw", scores.softmax(-1), value)


def simulate(path, files, options, with_flash):
    from tests import simulation

    wanted, _, _ = step_and_generate(path, files, options, torch.device("cpu"))
    replace(CPUAccelerator, "setup_device", lambda *_: None)
    if with_flash:
        replace(flash, "varlen_attn", attend_by_offsets)
        replace(flash, "why_unavailable", lambda *_: None)
    with simulation.Simulation():
        with pytest.raises(RuntimeError, match="two devices"):
            torch.ones(2, device=simulation.DEVICE) + torch.ones(2)
        results, marks, kernels = step_and_generate(
            path, files, options, simulation.DEVICE, simulation.waits
        )
    assert kernels.failures == {}
    assert kernels.versions["attention"] == ("flash" if with_flash else "plain")
    torch.testing.assert_close(results, wanted, atol=1e-4, rtol=1e-4)
    assert len(marks) == 1 + len(PACKS)
    assert simulation.waits[marks[0] : marks[-1]] == []


@pytest.mark.parametrize(
    ("model", "options", "with_flash"),
    [
        spare("13b", {"recompute": "none"}, False),
        ("13b", {"recompute": "full"}, True),
        ("7b", {"recompute": "selective", "new_tokens": tiny.NEW_TOKENS}, False),
        (
            "7b",
            {"finetuning": "full", "optimizer": "sgd", "learning_rate": 1e-5},
            False,
        ),  # it has no fused AdamW
        ("llama", {"recompute": "none"}, True),
        ("gpt2", {"recompute": "none"}, False),
        ("qwen3_5_moe", {"recompute": "none"}, False),
        *(spare(name, {"recompute": "none"}, False) for name in ("qwen2_moe", "gpt_oss")),
        spare("mixtral", {"finetuning": "full", "optimizer": "sgd", "learning_rate": 1e-5}, False),
    ],
)
def test_nothing_is_on_the_wrong_device_and_a_step_never_waits(
    models, files, tmp_path, model, options, with_flash
):
    path = models.get(model) or families.make(model, tmp_path)
    call_apart(simulate, path, files | {"root": tmp_path}, options, with_flash)


def train_on_the_simulated_device():
    from tests import simulation

    simulation.Simulation().__enter__()
    replace(CPUAccelerator, "setup_device", lambda *_: None)
    replace(trainer_options, "choose_strategy", lambda *_: SingleDevice(simulation.DEVICE))
    noise = Sampler._noise  # the simulated device has no random generator

    def on_the_host(self, request, like):
        return noise(self, request, torch.empty(like.shape)).to(like.device)

    replace(Sampler, "_noise", on_the_host)


@pytest.mark.parametrize("objective", ["sft", "distill", *map(spare, ("kto", "dpo", "grpo"))])
def test_the_entire_command_with_validation_and_a_resume(cli, job, models, preferences, objective):
    fit = ("fit", *job(), "--data.micro_batch_size=auto", "--model.lr_schedule=constant")
    if objective == "distill":
        teacher = f"--model.objective.teacher={models['teacher']}"
        fit = (*fit, *job("brief"), "--config=distill", teacher, "--model.objective.on_policy=0.5")
    elif objective == "grpo":
        reward = "--model.objective.reward=tests.extensions.letters"
        fit = (*fit, *job("brief"), "--config=grpo", reward, "--model.objective.temperature=0.8")
    elif objective != "sft":
        pairs = (f"--data.{split}={file}" for split, file in preferences["pairs"].items())
        fit = (*fit, f"--config={objective}", *pairs)
    cli(*fit, "--run=cpu")
    there = {"before": train_on_the_simulated_device}
    assert "on 1 × sim" in cli(*fit, "--run=sim", "--trainer.max_epochs=1", **there).text
    cli(*fit, "--run=sim", "--ckpt_path=last", **there)
    assert tiny.distance(cli.adapter("cpu"), cli.adapter("sim")) < 1e-5
    assert cli.predictions("cpu/validate") == cli.predictions("sim/validate")

"""Full fine-tuning with nothing of lit_sft's but the tokens: transformers' model, and torch."""

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from lit_sft.data.sample import IGNORE


def pretrained(path):
    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, trust_remote_code=False)


def mean_loss(model, samples):
    """One unpadded sample at a time."""
    logits = torch.cat([model(torch.tensor([s.ids[:-1]])).logits[0] for s in samples])
    labels = torch.tensor([label for s in samples for label in s.labels[1:]])
    return torch.nn.functional.cross_entropy(logits, labels, ignore_index=IGNORE)


def train(model, optimizer, samples, steps, clip=None):
    """Each step is on all samples. Returns the weights."""
    for _ in range(steps):
        mean_loss(model, samples).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
    return dict(model.named_parameters())


def weights(folder):
    """Copies, since a file may be replaced while its tensors are mapped."""
    return {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}

"""Models, tokenizers and records small enough for tests."""

import io
import json
import random
import shutil
from itertools import cycle, groupby, islice
from pathlib import Path

import numpy as np
import sentencepiece
import torch
from safetensors.torch import load_file, save_file
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from lit_sft.data.batches.loaders import dropout_keys
from lit_sft.data.batches.packing import pack
from lit_sft.data.chat.format import merge_sequences
from lit_sft.data.chat.tokens import BREAK
from lit_sft.data.records.row_parser import RowParser
from lit_sft.data.sample import IGNORE, Sample
from lit_sft.inference.engine import engine_class
from lit_sft.inference.engine.base import Capacity
from lit_sft.inference.request import Request
from lit_sft.models.build import (
    ModelSpec,
    build_model,
    choose_kernels,
    initial_values,
    load_model,
)
from lit_sft.models.chat_format import load_chat_format
from lit_sft.models.tuning.lora import Lora

ASSETS = Path(__file__).parent / "assets"
INPUTS = ASSETS / "inputs"
VOCABULARY = 320
WORDS = ["the", "rain", "in", "town", "stops", "trains", "and", "ships", "at", "noon", "雨", "停"]
NEW_TOKENS = ["<正午>", "[SHIPS]"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def records(count, seed=0):
    rng = random.Random(seed)

    def text(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    return [{"instruction": "title", "input": text(14), "output": text(5)} for _ in range(count)]


def pairs(count, seed=0):
    """The rejected answers end with a word that no chosen answer has."""
    return [
        {
            "instruction": good["instruction"],
            "input": good["input"],
            "chosen": good["output"],
            "rejected": f"{bad['output']} not",
        }
        for good, bad in zip(records(count, seed), records(count, seed + 100), strict=True)
    ]


def ratings(count, seed=0):
    """One answer in three is bad."""
    return [
        {"prompt": row["input"], "completion": row["chosen" if n % 3 else "rejected"]}
        | {"label": bool(n % 3)}
        for n, row in enumerate(pairs(count, seed))
    ]


def with_new_tokens(count):
    """Records in which two of the words are tokens that no tokenizer here has."""
    text = json.dumps(records(count)).replace("noon", NEW_TOKENS[0]).replace("ships", NEW_TOKENS[1])
    return json.loads(text)


def write(path, rows):
    path.write_text(json.dumps(rows, ensure_ascii=False), "utf-8")
    return str(path)


def _corpus():
    return [f"{row['instruction']} {row['input']}" for row in records(200)]


def baichuan(size, folder):
    """A reference model, with a SentencePiece tokenizer of the published one's kind."""
    shutil.copytree(ASSETS / f"small-{size}/model", folder)
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_corpus()),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCABULARY,
        byte_fallback=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        user_defined_symbols=["<reserved_106>", "<reserved_107>"],
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return str(folder)


def tokenizer(template=CHATML):
    trained = ByteLevelBPETokenizer()
    specials = ["<|im_start|>", "<|im_end|>"]
    trained.train_from_iterator(_corpus(), VOCABULARY, 1, False, specials)
    return PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer,
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=template,
    )


def sizes(kind):
    """For one of transformers' own models, with two query heads to a key head where it can."""
    values = {
        **{"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 64},
        **{"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2},
        **{"head_dim": 8, "max_position_embeddings": 256, "initializer_range": 0.2},
        **{"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None},
    }
    if kind in ("gpt2", "gpt_neox", "opt"):
        del values["num_key_value_heads"], values["head_dim"]
    return values


def other(kind, folder, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes(kind) | changes))
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def make_unseen(path, ids):
    """Give these tokens nearly the head's row of nine others, as if training had never met them."""
    file = Path(path, "model.safetensors")
    stored = {name: tensor.clone() for name, tensor in load_file(file).items()}
    head = stored.get("lm_head.weight", stored["model.embed_tokens.weight"])
    alike = [*ids, *range(10, 19)]
    head[alike] = head[10] + 1e-4 * torch.randn(len(alike), head.size(1))
    save_file(stored, file)
    return path


def load(
    path,
    lora=None,
    start=None,
    dtype=torch.float32,
    device="cpu",
    quantization=None,
    kernels="auto",
):
    lm = build_model(
        ModelSpec(str(path), lora or Lora(dropout=0), quantization=quantization, kernels=kernels),
        start,
        dtype,
    )
    choose_kernels(lm, torch.device(device))
    load_model(lm, torch.device(device), start.tensors if start else initial_values(lm, seed=0))
    return lm


def engine(lm, settings, rows=32, tokens=100_000, pass_tokens=None):
    device = next(lm.parameters()).device
    return engine_class(lm, settings)(lm, device, Capacity(rows, tokens, pass_tokens or tokens))


def generate(lm, samples, settings, stop, **capacity):
    """Each sample's new tokens, and the losses of all. A sample's seed is its length."""
    requests = [Request(sample, settings, len(sample.ids), stop) for sample in samples]
    engine(lm, settings, **capacity).run(requests)
    return [r.tokens for r in requests], torch.cat([r.losses for r in requests])


def chat_format(path, template=None):
    return load_chat_format(str(path), template)


def template(name):
    return str(INPUTS / f"{name}.jinja")


def input_rows(name):
    return list(map(json.loads, (INPUTS / f"{name}.jsonl").read_bytes().splitlines()))


def say(*turns):
    """Messages in OpenAI's format, each from its role and its text."""
    return [{"role": role, "content": text} for role, text in turns]


def dialogue(*texts):
    """A row in which the user and the assistant take turns."""
    return {"messages": say(*zip(cycle(("user", "assistant")), texts))}


def dialogues(count, seed=0):
    """Of one to three exchanges. Most answers have reasoning."""
    rng, rows = random.Random(seed), iter(records(3 * count, seed))
    result = []
    for _ in range(count):
        texts = []
        for row in islice(rows, rng.randint(1, 3)):
            reasoning = rng.choice(["", "<think>rain</think>", "<think>ships</think>"])
            texts += [row["input"][:12], reasoning + row["output"][:8]]
        result.append(dialogue(*texts))
    return result


def record(row):
    return RowParser().parse(row)


def encode(chat_format, row):
    """The one sequence of a record."""
    (sample,) = merge_sequences(chat_format.answers(record(row)))
    return sample


def shown(chat_format, sample):
    """Its text, with what is learned in ⟦brackets⟧."""
    parts = []
    pairs = zip(sample.ids, sample.labels, strict=True)
    for is_learned, run in groupby(pairs, key=lambda pair: pair[1] != IGNORE):
        ids = [label if is_learned else token for token, label in run]
        text = chat_format.tokens.decode(ids).replace(BREAK, "")
        parts.append(f"⟦{text}⟧" if is_learned else text)
    return "".join(parts)


def empty_model(module, dtype=torch.float32):
    """What the module would load, on the meta device."""
    return build_model(module.model_spec, module.tuned_weights, dtype)


def disturb(lm):
    """Move the adapter off its start, where half of it is zero and so has no effect."""
    generator = torch.Generator().manual_seed(0)
    for parameter in lm.trainable.values():
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator).to(parameter)
    return lm


def sample(prompt, answer):
    return Sample(prompt + answer, [IGNORE] * len(prompt) + answer, len(prompt))


def expected(size):
    """The reference results of one size, and its samples."""
    results = json.loads((ASSETS / f"small-{size}/expected.json").read_bytes())
    return results, [sample(s["prompt_ids"], s["answer_ids"]) for s in results["samples"]]


def training_pack(samples):
    """With the dropout keys of a training step."""
    keys = [dropout_keys(np.array(s.inputs), seed=0, step=0) for s in samples]
    return pack(samples, keys)


def distance(one, other):
    """The largest difference between two adapters' tensors."""
    assert one.keys() == other.keys()
    return max(float((one[key].detach().cpu() - other[key].cpu()).abs().max()) for key in one)

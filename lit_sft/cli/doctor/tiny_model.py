"""A Baichuan2 that trains in seconds, made on the spot so that nothing is downloaded."""

import io
import json
from pathlib import Path

import sentencepiece
import torch
from safetensors.torch import save_file

from lit_sft import files
from lit_sft.data.source_files import find_files
from lit_sft.models.pretrained.loader import build_empty
from lit_sft.models.pretrained.source import load_config

RECORDS = "demo://train"
_VOCABULARY = 2048
# Its heads are as wide as the real ones, so a GPU runs the same attention kernel.
_SIZES = {
    "hidden_size": 256,
    "intermediate_size": 352,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": _VOCABULARY,
}


def write(folder: Path, alibi: bool) -> Path:
    """Of the 13B's kind with `alibi`, and else of the 7B's."""
    positions = {} if alibi else {"max_position_embeddings": 4096}
    files.write_json(folder / "config.json", {"model_type": "baichuan", **_SIZES, **positions})
    files.write(folder / "tokenizer.model", _tokenizer())
    generator = torch.Generator().manual_seed(0)
    weights = {}
    model = build_empty(load_config(str(folder)), torch.float32, packed=False)
    for name, empty in model.named_parameters():
        if empty.dim() == 1:  # a norm's
            weights[name] = torch.ones(empty.shape)
        else:
            weights[name] = torch.randn(empty.shape, generator=generator) / empty.size(1) ** 0.5
    save_file(weights, folder / "model.safetensors")
    return folder


def _tokenizer() -> bytes:
    (path,) = find_files(RECORDS, "train")
    records = map(json.loads, path.read_bytes().splitlines())
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(text for record in records for text in record.values()),
        model_writer=model,
        model_type="bpe",
        vocab_size=_VOCABULARY,
        byte_fallback=True,
        add_dummy_prefix=False,
        normalization_rule_name="identity",  # the default would drop line breaks
        user_defined_symbols=["<reserved_106>", "<reserved_107>"],  # Baichuan2's two roles
        minloglevel=2,
    )
    return model.getvalue()

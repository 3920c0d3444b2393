"""The files that go with exported weights: configs, tokenizer and licence."""

import copy
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lit_sft import files, parsing
from lit_sft.data.chat.format import ChatFormat
from lit_sft.export import llama
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.generation import Generation, stop_tokens
from lit_sft.models.source import folder

# Tools that serve Baichuan2 run its own Python. lit_sft only hands it on.
_BAICHUAN = (
    *("tokenizer.model", "special_tokens_map.json", "tokenization_baichuan.py"),
    *("configuration_baichuan.py", "modeling_baichuan.py", "generation_utils.py", "quantizer.py"),
)
_LICENCES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE")
# They prepare the input of a wrapper's towers.
_PROCESSORS = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)


def read_json(name_or_path: str, name: str) -> dict[str, Any]:
    path = folder(name_or_path, name) / name
    return parsing.read_json(path) if path.exists() else {}


def _copy(name_or_path: str, names: tuple[str, ...], out: Path) -> None:
    source = folder(name_or_path, *names)
    for name in names:
        if (source / name).exists():
            shutil.copyfile(source / name, out / name)


def config(values: dict[str, Any], lm: CausalLM, dtype: str, out: Path) -> None:
    """config.json, from the base's `values` and what tuning has changed."""
    values = copy.deepcopy(values) | {"torch_dtype": dtype}
    text = values.get("text_config") or values
    for part in (values, text):
        for key in {"dtype", "torch_dtype"} & part.keys():  # its newer name, and its older
            part[key] = dtype
        if lm.loader.untied:
            part["tie_word_embeddings"] = False
    vocabulary = lm.loader.vocabulary
    if vocabulary.size != vocabulary.stored_size:
        text["vocab_size"] = vocabulary.size
    files.write_json(out / "config.json", values)


def tokenizer(
    name_or_path: str, form: ChatFormat, thinks: bool, out: Path, as_llama: bool = False
) -> None:
    template = form.template.for_export(thinks)
    if as_llama:
        llama.tokenizer(form.tokenizer, template).save_pretrained(out)
    elif hasattr(form.tokenizer, "role_tokens"):
        _published_tokenizer(name_or_path, form.tokenizer, template, out)
    else:
        own = copy.copy(form.tokenizer)
        own.chat_template = template
        own.save_pretrained(out)


def _published_tokenizer(name_or_path: str, tokenizer: Any, template: str, out: Path) -> None:
    """Baichuan2's files as they are, with the chat template and any new tokens added."""
    _copy(name_or_path, _BAICHUAN, out)
    values = read_json(name_or_path, "tokenizer_config.json") | {"chat_template": template}
    if added := tokenizer.tokens_beyond_sentencepiece():
        # Its own code runs on old releases of transformers, which know only this file.
        files.write_json(out / "added_tokens.json", {t.content: i for i, t in added.items()})
        every = tokenizer.added_tokens_decoder
        values["added_tokens_decoder"] = {i: token.__getstate__() for i, token in every.items()}
    files.write_json(out / "tokenizer_config.json", values)


def generation_config(name_or_path: str, form: ChatFormat, settings: Generation, out: Path) -> None:
    """The run's decoding in place of the base's, so that the model answers as it was scored."""
    config = read_json(name_or_path, "generation_config.json")
    ours, plain = asdict(settings), asdict(Generation())
    config = {key: value for key, value in config.items() if key.endswith("_token_id")}
    config |= {key: value for key, value in ours.items() if value != plain[key]}
    config |= {"max_new_tokens": settings.max_new_tokens, "do_sample": settings.do_sample}
    if settings.do_sample:
        config["top_k"] = settings.top_k  # transformers' default is 50
    stop = stop_tokens(name_or_path, form.eos_id)
    config["eos_token_id"] = stop if len(stop) > 1 else stop[0]
    files.write_json(out / "generation_config.json", config)


def licences_and_processors(name_or_path: str, out: Path) -> None:
    _copy(name_or_path, (*_LICENCES, *_PROCESSORS), out)

"""The files that go with exported weights: configs, tokenizer and licence."""

import copy
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lit_sft import files, parsing
from lit_sft.data.chat.format import ChatFormat
from lit_sft.export import llama
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.chat_format import for_export
from lit_sft.models.generation import Generation
from lit_sft.models.pretrained import schemes, source
from lit_sft.models.pretrained.vocabulary import NewToken
from lit_sft.storage.run.settings import RunSettings

# Tools that serve Baichuan2 run the model's own Python files. lit_sft only copies them.
_BAICHUAN_CODE = [
    "tokenization_baichuan.py",
    "configuration_baichuan.py",
    "modeling_baichuan.py",
    "generation_utils.py",
    "quantizer.py",
]
_TOKENIZER_CONFIG = "tokenizer_config.json"
_LICENCES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE")
# A multimodal model's settings for images and video
_PROCESSORS = ("preprocessor_config.json", "video_preprocessor_config.json")


def read_json(name_or_path: str, name: str) -> dict[str, Any]:
    path = source.folder(name_or_path, name) / name
    return parsing.read_json(path) if path.exists() else {}


def _copy(name_or_path: str, names: tuple[str, ...], out: Path) -> None:
    folder = source.folder(name_or_path, *names)
    for name in names:
        if (folder / name).exists():
            shutil.copyfile(folder / name, out / name)


def write_config(values: dict[str, Any], lm: CausalLM, dtype: str, out: Path) -> None:
    """Write config.json: the base model's `values`, plus what tuning has changed."""
    values = copy.deepcopy(values) | {"torch_dtype": dtype}
    text = values.get("text_config") or values
    for part in (values, text):
        for key in {"dtype", "torch_dtype"} & part.keys():  # the key's new name and its old name
            part[key] = dtype
        part.pop(schemes.CONFIG_KEY, None)  # the weights are written dequantised
        if lm.loader.untied:
            part["tie_word_embeddings"] = False
    vocabulary = lm.loader.vocabulary
    if vocabulary.size != vocabulary.stored_size:
        text["vocab_size"] = vocabulary.size
    files.write_json(out / "config.json", values)


def write_tokenizer(
    lm: CausalLM, chat_format: ChatFormat, settings: RunSettings, out: Path, as_llama: bool = False
) -> None:
    """Copy the base model's tokenizer files, and add the chat template and any new tokens.

    `save_pretrained` would write files that transformers 4 cannot read, and no tokenizer.model.
    """
    template = for_export(chat_format, settings.thinks, settings.instruction)
    if as_llama:
        llama.tokenizer(chat_format.tokenizer, template).save_pretrained(out)
        return
    own_files = chat_format.tokenizer.vocab_files_names.values()
    own_code = _BAICHUAN_CODE if hasattr(chat_format.tokenizer, "role_tokens") else ()
    names = (*source.TOKENIZER_FILES, *own_files, *source.PROCESSOR_TEMPLATE_FILES, *own_code)
    _copy(lm.loader.name_or_path, names, out)
    # Tools differ in where they look first, so no file may keep the base's template.
    files.write(out / "chat_template.jinja", template)
    _update(out / _TOKENIZER_CONFIG, {"chat_template": template})
    for name in source.PROCESSOR_TEMPLATE_FILES:
        if "chat_template" in read_json(str(out), name):
            _update(out / name, {"chat_template": template})
    if tokens := lm.loader.vocabulary.tokens:
        _add_tokens(chat_format.tokenizer, tokens, out)


def _add_tokens(tokenizer: Any, tokens: Sequence[NewToken], out: Path) -> None:
    """Add tokens to the files in `out`, wherever any release of transformers looks for them."""
    ids = {token.content: tokenizer.convert_tokens_to_ids(token.content) for token in tokens}
    added = {i: token.__getstate__() for i, token in sorted(tokenizer.added_tokens_decoder.items())}
    _update(out / _TOKENIZER_CONFIG, {"added_tokens_decoder": added})
    _update(out / "added_tokens.json", {text: i for text, i in ids.items() if i in added})
    if (out / "tokenizer.json").exists():
        listed = [{"id": index, **token} for index, token in added.items()]
        _update(out / "tokenizer.json", {"added_tokens": listed})

    # A reserved token would become special again if it stayed in one of these lists.
    ordinary = {token.content for token in tokens if not token.special}
    for path in (out / _TOKENIZER_CONFIG, out / "special_tokens_map.json"):
        values = read_json(str(out), path.name)
        for key in ("additional_special_tokens", "extra_special_tokens"):
            if isinstance(values.get(key), list):
                _update(path, {key: [t for t in values[key] if _text_of(t) not in ordinary]})


def _text_of(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _update(path: Path, changes: dict[str, Any]) -> None:
    files.write_json(path, (parsing.read_json(path) if path.exists() else {}) | changes)


def write_generation_config(
    name_or_path: str, chat_format: ChatFormat, settings: Generation, out: Path
) -> None:
    """Use the run's decoding settings, so that the model answers as it did when it was scored."""
    config = read_json(name_or_path, "generation_config.json")
    ours, defaults = settings.for_transformers(), Generation().for_transformers()
    config = {key: value for key, value in config.items() if key.endswith("_token_id")}
    config |= {key: value for key, value in ours.items() if value != defaults[key]}
    config |= {"max_new_tokens": settings.token_limit, "do_sample": settings.do_sample}
    if settings.do_sample:
        config["top_k"] = settings.top_k  # transformers' default is 50
    stop = source.stop_tokens(name_or_path, chat_format.eos_id)
    config["eos_token_id"] = stop if len(stop) > 1 else stop[0]
    files.write_json(out / "generation_config.json", config)


def copy_licences_and_processors(name_or_path: str, out: Path) -> None:
    _copy(name_or_path, (*_LICENCES, *_PROCESSORS), out)

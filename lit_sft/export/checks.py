"""What an export must pass before it is kept."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from lit_sft.console import log
from lit_sft.data.chat.format import ChatFormat
from lit_sft.data.chat.template import with_fixed_date
from lit_sft.data.records.record import Message, Record
from lit_sft.errors import first_of, require
from lit_sft.models.pretrained.files import Weights
from lit_sft.models.pretrained.loader import build_empty
from lit_sft.models.pretrained.source import load_config, load_tokenizer
from lit_sft.models.pretrained.vocabulary import NewToken, Vocabulary
from lit_sft.storage.run.settings import RunSettings

_QUESTION = "为以下内容生成一个标题：\n大雨使 12 趟列车停运。Trains will run again at noon."
_PROBE = Record((Message.question(_QUESTION), Message.answer("大雨致列车停运 Rain stops trains")))
_INSTEAD = "so nothing was written. Serve the run's own adapter/ or model/."


def against_base(out: Path, base: str, vocabulary: Vocabulary, untied: bool) -> None:
    """By the headers of the files alone. Only new tokens and an `untied` head may change them."""
    written, stored = Weights(str(out)).layout, Weights(base).layout
    faults = [f"it lacks {name}" for name in stored if name not in written]
    added = [name for name in written if name not in stored]
    allowed = 1 if untied else 0  # the second of the two weights that were tied
    faults += [f"it adds {name}" for name in added[allowed:]]
    for name in stored.keys() & written.keys():
        then, now = list(stored[name].shape), list(written[name].shape)
        has_grown = then[:1] == [vocabulary.stored_size] and now == [vocabulary.size, *then[1:]]
        if now != then and not has_grown:
            faults.append(f"{name} is {now}, not {then}")
    require(not faults, f"The export is not laid out as {base} is: {first_of(faults)}, {_INSTEAD}")


def against_class(out: Path, base: str) -> None:
    """By transformers' own loader. What it also says of the base's files is no fault of ours."""
    name, faults = _loading_faults(str(out))
    inherited = _loading_faults(base)[1] if faults else []
    own = [fault for fault in faults if fault not in inherited]
    require(not own, f"The export would not load as {name}: {first_of(own)}, {_INSTEAD}")
    if lacking := [fault for fault in faults if fault.startswith("it lacks")]:
        log.warning(f"Like its base, the export is no whole {name}: {first_of(lacking)}.")


def _loading_faults(name_or_path: str) -> tuple[str, list[str]]:
    """The class that config.json names, and what it misses in the files or cannot place."""
    loads, config = _class_and_config(load_config(name_or_path))
    model, report = loads.from_pretrained(
        None,
        config=config,
        state_dict=dict(Weights(name_or_path).layout),  # which has no values to read
        device_map="meta",
        use_kernels=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    faults = [f"it lacks {name}" for name in report["missing_keys"]]
    faults += [f"there is no place for {name}" for name in report["unexpected_keys"]]
    faults += [f"{name} has another shape" for name, *_ in report["mismatched_keys"]]
    return type(model).__name__, sorted(faults)


def _class_and_config(config: Any) -> tuple[Any, Any]:
    """A wrapper's config may name its language model's class, which takes only a part of it."""
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        for part in (config, config.get_text_config()):
            if named and isinstance(part, named.config_class):
                return named, part
    return type(build_empty(config, torch.float32, packed=False)), config


def probe_ids(form: ChatFormat) -> list[int]:
    """The text whose logits are compared."""
    return next(form.answers(_PROBE)).ids


def against_prompt(
    out: Path, form: ChatFormat, settings: RunSettings, new: Sequence[NewToken]
) -> None:
    """The written tokenizer and template, as transformers uses them, must give the run's ids."""
    exported = load_tokenizer(str(out))
    question = " ".join([_QUESTION, *(token.content for token in new if not token.special)])
    prompt = exported.apply_chat_template(
        [{"role": "user", "content": question}],
        chat_template=with_fixed_date(exported.chat_template),
        add_generation_prompt=True,
        return_dict=False,
    )
    asked = Message.question(settings.instruction or "", question)
    trained = form.tokens.ids(form.template.render([asked], thinking=settings.thinks))
    require(
        prompt == trained,
        f"Other tools would prompt the export with other tokens than it was trained on, {_INSTEAD}"
        f"\n  TunedWeights: {form.tokenizer.convert_ids_to_tokens(trained)}"
        f"\n  Export: {exported.convert_ids_to_tokens(prompt)}",
    )

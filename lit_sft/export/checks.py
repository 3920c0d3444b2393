"""The checks that an export must pass: its layout, its prompts, and its logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from lit_sft import lazy
from lit_sft.console import log
from lit_sft.data.chat.format import ChatFormat
from lit_sft.data.chat.template import with_fixed_date
from lit_sft.data.records.record import Message, Record
from lit_sft.errors import first_of, require
from lit_sft.models import quantization
from lit_sft.models.build import build_tuned, initial_values, load_model
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.families import overflows_in_fp16
from lit_sft.models.pretrained.loader import build_empty, materialize
from lit_sft.models.pretrained.quantized import open_weights
from lit_sft.models.pretrained.schemes import CONFIG_KEY
from lit_sft.models.pretrained.source import load_config, load_tokenizer
from lit_sft.models.pretrained.vocabulary import NewToken, Vocabulary
from lit_sft.storage.run.model import RunModel
from lit_sft.storage.run.settings import RunSettings

_QUESTION = "为以下内容生成一个标题：\n大雨使 12 趟列车停运。Trains will run again at noon."
_PROBE = Record((Message.question(_QUESTION), Message.answer("大雨致列车停运 Rain stops trains")))
_REFUSAL = "so nothing was written. Serve the run's own adapter/ or model/."
_CPU = torch.device("cpu")
_LEAST_KEPT = 0.9  # of the tuning's effect
# As a share of the largest logit. Rounding stays far below this, and a wrong merge far above.
_MOST_DRIFT = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.25, "q8_0": 0.25}
# Half of the maximum, because other texts may give larger activations than the probe does.
_LARGEST_SAFE_IN_FP16 = torch.finfo(torch.float16).max / 2


def _layout(source: str) -> dict[str, Tensor]:
    return open_weights(source, load_config(source)).layout


def check_layout(out: Path, base: str, vocabulary: Vocabulary, untied: bool) -> None:
    """Compare names and shapes with the base's. Only new tokens or an `untied` head may differ."""
    written, stored = _layout(str(out)), _layout(base)
    problems = [f"it lacks {name}" for name in stored if name not in written]
    added = [name for name in written if name not in stored]
    allowed = 1 if untied else 0  # the second of the two weights that were tied
    problems += [f"it adds {name}" for name in added[allowed:]]
    for name in stored.keys() & written.keys():
        before, after = list(stored[name].shape), list(written[name].shape)
        grew = before[:1] == [vocabulary.stored_size] and after == [vocabulary.size, *before[1:]]
        if after != before and not grew:
            problems.append(f"{name} is {after}, not {before}")
    require(
        not problems, f"The export is not laid out as {base} is: {first_of(problems)}, {_REFUSAL}"
    )


def check_loads_in_transformers(out: Path, base: str) -> None:
    """Problems that transformers also finds in the base's files do not count."""
    name, missing, problems = _try_loading(str(out))
    inherited = _try_loading(base)[2] if problems else []
    new = [problem for problem in problems if problem not in inherited]
    require(not new, f"The export would not load as {name}: {first_of(new)}, {_REFUSAL}")
    if missing:
        log.warning(f"Like its base, the export is not a complete {name}: {first_of(missing)}.")


def _try_loading(name_or_path: str) -> tuple[str, list[str], list[str]]:
    """Returns the class that config.json names, its missing tensors, and all its problems."""
    config = load_config(name_or_path)
    for part in (config, config.get_text_config()):  # the layout is that of unquantised weights
        vars(part).pop(CONFIG_KEY, None)
    model_class, config = _class_and_config(config)
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=dict(_layout(name_or_path)),  # on the meta device, so nothing is read
        device_map="meta",
        use_kernels=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    missing = sorted(f"it lacks {name}" for name in report["missing_keys"])
    others = [f"there is no place for {name}" for name in report["unexpected_keys"]]
    others += [f"{name} has the wrong shape" for name, *_ in report["mismatched_keys"]]
    return type(model).__name__, missing, sorted(missing + others)


def _class_and_config(config: Any) -> tuple[Any, Any]:
    """A multimodal config may name the language model's class, which takes only the text config."""
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        for part in (config, config.get_text_config()):
            if named and isinstance(part, named.config_class):
                return named, part
    return type(build_empty(config, torch.float32, packed=False)), config


def probe_ids(chat_format: ChatFormat) -> list[int]:
    """The tokens of the text whose logits are compared."""
    return next(chat_format.answers(_PROBE)).ids


def check_prompt(
    out: Path, chat_format: ChatFormat, settings: RunSettings, new: Sequence[NewToken]
) -> None:
    """In transformers, the exported tokenizer and template must give the run's prompt tokens."""
    exported = load_tokenizer(str(out))
    question = " ".join([_QUESTION, *(token.content for token in new if not token.special)])
    prompt = exported.apply_chat_template(
        [{"role": "user", "content": question}],
        chat_template=with_fixed_date(exported.chat_template),
        add_generation_prompt=True,
        return_dict=False,
    )
    asked = Message.question(settings.instruction or "", question)
    trained = chat_format.tokens.ids(chat_format.template.render([asked], thinking=settings.thinks))
    require(
        prompt == trained,
        f"Other tools would prompt the export differently from how it was trained, {_REFUSAL}"
        f"\n  Trained: {chat_format.tokenizer.convert_ids_to_tokens(trained)}"
        f"\n  Export: {exported.convert_ids_to_tokens(prompt)}",
    )


@dataclass(frozen=True)
class Fidelity:
    """How closely the exported weights reproduce the run's logits.

    Rounding a merged weight can undo a small update. The logits then still look right, as they are
    the base model's. So `kept` measures how much of the *change* from the base model remains.
    """

    dtype: str
    kept: float  # the share of the tuning's effect on the logits
    drift: float  # the largest change of a logit
    largest: float  # the largest logit
    agreeing: int  # positions at which the export and the run predict the same token
    positions: int

    @property
    def is_same_model(self) -> bool:
        return self.drift <= _MOST_DRIFT[self.dtype] * self.largest

    @property
    def keeps_tuning(self) -> bool:
        """A share far above 1 fails too: it means that rounding noise outweighs the effect."""
        return abs(self.kept - 1) <= 1 - _LEAST_KEPT

    def figures(self) -> dict[str, Any]:
        return {
            "tuning's effect kept": f"{self.kept:.0%}",
            "largest change of a logit": float(f"{self.drift:.3g}"),
            "largest logit": float(f"{self.largest:.3g}"),
            "same next token": f"{self.agreeing} of {self.positions}",
        }


class ReferenceLogits:
    """The logits of one text before and after tuning, computed in fp32."""

    def __init__(self, tuned: RunModel, ids: list[int]) -> None:
        self._ids = ids
        self._largest_activation = 0.0
        lm = build_unloaded(tuned)
        self._config = lm.config
        for module in lm.modules():
            module.register_forward_hook(self._note_activation)
        self._tuned = _logits(lm, ids, tuned.weights.tensors)

        # The model before its first step, which already has any new tokens and quantization
        lm = build_unloaded(tuned)
        lm.loader.prefer({})
        self._untuned = _logits(lm, ids, initial_values(lm, seed=0))

    def _note_activation(self, _module: Any, _inputs: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        if isinstance(output, Tensor) and output.is_floating_point() and output.numel():
            self._largest_activation = max(self._largest_activation, float(output.abs().max()))

    def dtypes(self) -> list[str]:
        """The dtypes to try by default: the base model's, and then each more precise one."""
        stored = str(self._config.dtype or "float32").removeprefix("torch.")
        by_precision = ["bfloat16", "float16", "float32"]
        dtypes = by_precision[by_precision.index(stored) :] if stored in by_precision else []
        if self.overflows_in_fp16:
            dtypes = [dtype for dtype in dtypes if dtype != "float16"]
        return dtypes or ["float32"]

    @property
    def overflows_in_fp16(self) -> bool:
        return overflows_in_fp16(self._config) or self._largest_activation > _LARGEST_SAFE_IN_FP16

    def compare(self, written: CausalLM, dtype: str) -> Fidelity:
        """`written` is an unloaded model that reads the exported files."""
        got, expected = _logits(written, self._ids, {}), self._tuned
        return Fidelity(
            dtype,
            kept=share_kept(expected - self._untuned, got - self._untuned),
            drift=float((got - expected).abs().max()),
            largest=float(expected.abs().max()),
            agreeing=int((got.argmax(-1) == expected.argmax(-1)).sum()),
            positions=len(got),
        )


def share_kept(effect: Tensor, remaining: Tensor) -> float:
    """The projection of `remaining` onto `effect`. Both are logit changes, [positions, vocab]."""
    # Shifting all logits of a position changes no probability, so that part does not count.
    effect = effect - effect.mean(-1, keepdim=True)
    size = effect.square().sum(dtype=torch.float64)
    return float((effect * remaining).sum(dtype=torch.float64) / size) if size else 1.0


def build_unloaded(tuned: RunModel) -> CausalLM:
    return build_tuned(tuned.base.source, tuned.weights, quantize=tuned.settings.quantization)


@torch.no_grad()
def _logits(lm: CausalLM, ids: list[int], trained: lazy.Tensors) -> Tensor:
    """Run an unloaded model with one layer in memory at a time. It cannot be run again."""
    names = lm.loader.names
    quantization.install(lm)
    # Hide the layers' weights from the loader until their layer runs.
    later = {p: names.pop(p) for p in lm.layers.parameters() if p in names}
    load_model(lm, _CPU, trained)

    def fill(layer: nn.Module, _: Any) -> None:
        names.update((p, later[p]) for p in layer.parameters() if p in later)
        lm.loader.fill(layer, _CPU)

    def empty(layer: nn.Module, *_: Any) -> None:
        for parameter in layer.parameters():
            if parameter in later:  # some models run a layer more than once
                materialize(parameter, parameter.detach().to("meta"))

    for layer in lm.layers:
        layer.register_forward_pre_hook(fill)
        layer.register_forward_hook(empty)
    result = lm.eval().model(torch.tensor([ids]), use_cache=False).logits[0]
    lm.to_empty(device="meta")  # frees the embedding and the head
    return result

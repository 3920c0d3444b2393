"""The model card of an adapter or an export: what it was made from, and how it scored."""

from pathlib import Path
from typing import Any

import yaml

from lit_sft import files, modelscope
from lit_sft.console import as_code, log
from lit_sft.metrics.collection import ON_REQUEST
from lit_sft.metrics.names import ALSO_IN_TRAIN, CUT_OFF
from lit_sft.metrics.text import ReferenceScores, WordRouge
from lit_sft.models.pretrained.source import is_folder, split_revision
from lit_sft.models.pretrained.vocabulary import new_tokens_of
from lit_sft.models.trained import FULL, TunedWeights
from lit_sft.storage.results import PREFIX, RESULTS, ResultsFolder
from lit_sft.storage.run.model import RunModel
from lit_sft.storage.run.settings import RunSettings

_COUNTS = ("samples", CUT_OFF, ALSO_IN_TRAIN)
_SCORES = (*ReferenceScores.names, *WordRouge.names, "perplexity", "reward-accuracy", *ON_REQUEST)
_REWRITTEN = "<!-- lit_sft rewrites this file at each save, unless you remove this line. -->"


def write_for_export(tuned: RunModel, figures: dict[str, Any], library: str, out: Path) -> None:
    source, weights = tuned.base.source, tuned.weights
    facts = _provenance(source, tuned.base.fingerprint, weights, tuned.train_sources)
    facts |= _scores(tuned) | {"against the run": figures} | _instruction(tuned.settings)
    how = "A LoRA adapter was merged into the base model in fp32"
    if weights.finetuning == FULL:
        how = "The base model's own weights were trained"
    files.write(out / "README.md", _render("A model", how, library, source, facts))


def write_for_adapter(
    adapter: TunedWeights, source: str, settings: RunSettings | None, data: list[str], out: Path
) -> None:
    """A README that the user wrote is left alone."""
    path = out / "README.md"
    if path.exists() and _REWRITTEN.encode() not in path.read_bytes():
        return
    fingerprint = adapter.provenance.base if adapter.provenance else None
    facts = _provenance(source, fingerprint, adapter, data) | _instruction(settings)
    how = "Load it on the base model with peft, or run `lit_sft serve --adapter` on this folder"
    files.write(path, f"{_render('A LoRA adapter', how, 'peft', source, facts)}\n{_REWRITTEN}\n")


def _render(what: str, how: str, library: str, source: str, facts: dict[str, Any]) -> str:
    """Text from the user goes only into YAML or a code block, so it cannot act as markup."""
    header = {"library_name": library, "pipeline_tag": "text-generation", "tags": ["lit_sft"]}
    if not (is_folder(source) or source.startswith(modelscope.PREFIX)):  # the hub checks the name
        header["base_model"], _ = split_revision(source)
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# {what} tuned with lit_sft\n\n"
        f"{how}. The licences of that model and of the training data apply. Prompt it through its "
        "chat template.\n\n"
        f"{as_code(yaml.safe_dump(facts, allow_unicode=True, sort_keys=False))}\n"
    )


def _instruction(settings: RunSettings | None) -> dict[str, str]:
    if not (settings and settings.instruction):
        return {}
    return {"put this, and a line break, before each text": settings.instruction}


def _provenance(
    source: str, fingerprint: str | None, weights: TunedWeights, data: list[str]
) -> dict[str, Any]:
    name, revision = split_revision(source)
    provenance = weights.provenance
    facts = {
        "base model": Path(name).name if is_folder(name) else name,
        "revision of the base model": revision,
        "fingerprint of the base model": fingerprint,
        **_method(weights),
        "objective": provenance.objective if provenance else None,
        "new tokens": [token.content for token in new_tokens_of(weights.config)] or None,
        "step": provenance.step if provenance else None,
        "training data": list(map(_public_name, data)) or None,
        "digest of the training tokens": provenance.train_tokens if provenance else None,
    }
    return {key: value for key, value in facts.items() if value is not None}


def _method(weights: TunedWeights) -> dict[str, Any]:
    config = weights.config
    if weights.finetuning == FULL:
        return {"frozen": config["freeze"] or None, "digest of the weights": weights.digest()}
    return {
        "LoRA": {key: config.get(key) for key in ("r", "lora_alpha", "target_modules")},
        "fully trained modules": config.get("modules_to_save"),
        "digest of the adapter": weights.digest(),
    }


def _public_name(source: str) -> str:
    """Model cards get published, so they must not reveal the user's folders."""
    return source if "://" in source else Path(source).name


def _scores(tuned: RunModel) -> dict[str, Any]:
    """The scores of the latest test of exactly these weights on this base model."""
    found = sorted(tuned.run.path.glob(f"test*/{RESULTS}"), key=lambda path: -path.stat().st_mtime)
    wanted = (tuned.weights.digest(), tuned.base.fingerprint, tuned.settings.quantization)
    for path in found:
        results = ResultsFolder(path.parent).read(RESULTS)
        if results is None:
            log.warning(
                f"{path} has changed, or is from an older release. The model card omits it."
            )
            continue
        base, adapter, data = (results["provenance"][part] for part in ("base", "adapter", "data"))
        if adapter and (adapter["digest"], base["fingerprint"], base["quantization"]) == wanted:
            names = [_public_name(file["source"]) for file in data["files"]]
            scores = {n: results[PREFIX + n] for n in _COUNTS + _SCORES if PREFIX + n in results}
            return {"test": {"data": names, **scores}}
    log.info("The model card has no scores: `lit_sft test` has not scored these weights.")
    return {}

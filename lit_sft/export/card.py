"""The model card of an export: what the model was made of, and how it has scored."""

from pathlib import Path
from typing import Any

import yaml

from lit_sft import files
from lit_sft.console import as_code, log
from lit_sft.models.source import is_folder, split_revision
from lit_sft.models.trained import Trained
from lit_sft.models.vocabulary import new_tokens_of
from lit_sft.storage.results import RESULTS, ResultsFolder
from lit_sft.storage.tuned import Tuned

_SCORES = ("samples", "rouge-1", "rouge-2", "rouge-l", "bleu-4", "perplexity")


def write(tuned: Tuned, drift: dict[str, Any], out: Path) -> None:
    """Whatever comes from the user stands in YAML or in a code block, where it is only text."""
    header: dict[str, Any] = {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["lit_sft"],
    }
    if not is_folder(tuned.base.source):
        header["base_model"], _ = split_revision(tuned.base.source)
    facts = _provenance(tuned) | _scores(tuned) | {"against the run": drift}
    if tuned.instruction:
        facts["put this, and a line break, before each text"] = tuned.instruction
    how = "A LoRA adapter was merged into the base model in fp32"
    if tuned.trained.is_full:
        how = "The base model's own weights were trained"
    files.write(
        out / "README.md",
        f"---\n{yaml.safe_dump(header)}---\n\n# A model tuned with lit_sft\n\n"
        f"{how}. The licences of that model and of the training data apply. Prompt it through its "
        "chat template.\n\n"
        f"{as_code(yaml.safe_dump(facts, allow_unicode=True, sort_keys=False))}\n",
    )


def _provenance(tuned: Tuned) -> dict[str, Any]:
    name, revision = split_revision(tuned.base.source)
    trained, provenance = tuned.trained, tuned.trained.provenance
    facts = {
        "base model": Path(name).name if is_folder(name) else name,
        "revision of the base model": revision,
        "fingerprint of the base model": tuned.base.fingerprint,
        **_method(trained),
        "new tokens": [token.content for token in new_tokens_of(trained.config)] or None,
        "step": provenance.step if provenance else None,
        "training data": list(map(_public_name, tuned.train_sources)),
        "digest of the training tokens": provenance.train_tokens if provenance else None,
    }
    return {key: value for key, value in facts.items() if value is not None}


def _method(trained: Trained) -> dict[str, Any]:
    config = trained.config
    if trained.is_full:
        return {"frozen": config["freeze"] or None, "digest of the weights": trained.digest()}
    return {
        "LoRA": {key: config.get(key) for key in ("r", "lora_alpha", "target_modules")},
        "trained whole": config.get("modules_to_save"),
        "digest of the adapter": trained.digest(),
    }


def _public_name(source: str) -> str:
    """A card gets published, so it names no folder of the user's."""
    return source if "://" in source else Path(source).name


def _scores(tuned: Tuned) -> dict[str, Any]:
    """The latest test of these very values, on this base."""
    found = sorted(tuned.run.path.glob(f"test*/{RESULTS}"), key=lambda path: -path.stat().st_mtime)
    wanted = (tuned.trained.digest(), tuned.base.fingerprint, tuned.quantization)
    for path in found:
        results = ResultsFolder(path.parent).read(RESULTS)
        if results is None:
            log.warning(f"{path} has changed, or is from an older release. The card omits it.")
            continue
        base, adapter, data = (results["provenance"][part] for part in ("base", "adapter", "data"))
        if adapter and (adapter["digest"], base["fingerprint"], base["quantization"]) == wanted:
            names = [_public_name(file["source"]) for file in data["files"]]
            scores = {n: results[f"predict_{n}"] for n in _SCORES if f"predict_{n}" in results}
            return {"test": {"data": names, **scores}}
    log.info("The card has no scores: these weights have not been through `lit_sft test`.")
    return {}

"""Translating the options of LLaMA-Factory's stages `dpo` and `kto` into `model.objective`."""

from typing import Any

from lit_sft.cli.llama_factory.options import Options
from lit_sft.errors import require

# Terms that would change the loss, and that no objective here has. 0 leaves each out.
_OTHER_TERMS = ("dpo_label_smoothing", "pref_bco_weight")


def translate_objective(options: Options, stage: str, adapter: str | None) -> dict[str, Any] | None:
    """None for a stage that is SFT here. `adapter` is the one that the run starts from."""
    if stage not in ("dpo", "kto"):
        return None
    for name in _OTHER_TERMS:
        require(not options.take(name, float), f"lit_sft's losses have no {name}. Remove it.")
    require("ld_alpha" not in options.left, "lit_sft's losses have no ld_alpha. Remove it.")
    name, arguments = _kto(options) if stage == "kto" else _pairwise(options)
    if name in ("DPO", "KTO"):
        _check_reference(options, adapter)
    return {"class_path": f"lit_sft.objectives.{name}", "init_args": arguments}


def _pairwise(options: Options) -> tuple[str, dict[str, Any]]:
    loss = options.take("pref_loss", str, "sigmoid", formerly="dpo_loss")
    beta = options.take("pref_beta", float, 0.1, formerly="dpo_beta")
    sft_weight = options.take("pref_ftx", float, 0.0, formerly="dpo_ftx")
    if loss in ("sigmoid", "ipo"):
        return "DPO", {"beta": beta, "loss": loss, "sft_weight": sft_weight}
    require(
        loss in ("orpo", "simpo"),
        f"pref_loss is {loss}, but lit_sft has sigmoid, ipo, orpo and simpo. Change it, or write "
        "that loss as a subclass of lit_sft.objectives.PairwiseObjective.",
    )
    require(not sft_weight, f"lit_sft's {loss} has no pref_ftx. Remove it.")
    if loss == "orpo":
        return "ORPO", {"beta": beta}
    return "SimPO", {"beta": beta, "gamma": options.take("simpo_gamma", float, 0.5)}


def _kto(options: Options) -> tuple[str, dict[str, Any]]:
    sft_weight = options.take("pref_ftx", float, 0.0, formerly="kto_ftx")
    require(not sft_weight, "lit_sft's kto has no pref_ftx. Remove it.")
    return "KTO", {
        "beta": options.take("pref_beta", float, 0.1, formerly="kto_beta"),
        "desirable_weight": options.take("kto_chosen_weight", float, 1.0),
        "undesirable_weight": options.take("kto_rejected_weight", float, 1.0),
    }


def _check_reference(options: Options, adapter: str | None) -> None:
    model, adapters = options.take("ref_model"), options.take("ref_model_adapters")
    is_start = model == options.given["model_name_or_path"] and (
        (adapters and str(options.find(adapters))) == adapter
    )
    require(
        model is None or is_start,
        "ref_model names another model than the one that the run starts from, which is the only "
        "reference that lit_sft has. Remove ref_model and ref_model_adapters.",
    )
    if adapter and model is None:
        options.notes.append(
            "The reference here includes the adapter that the run starts from, where "
            "LLaMA-Factory's is the base model alone."
        )

"""What release 0.1 offered is still there. The lists were taken from that release's own code."""

import inspect
import json
import pkgutil
import re

import pytest

from lit_sft.__main__ import dispatch
from lit_sft.cli.arguments import CONFIGS
from tests import tiny

RELEASED = json.loads((tiny.ASSETS / "released-0.1.json").read_bytes())


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_flags(command, capsys):
    with pytest.raises(SystemExit):
        dispatch([command, "--help"])
    offered = re.findall(r"--[\w.]+", capsys.readouterr().out)
    assert set(RELEASED["flags"][command].split()) <= set(offered)


@pytest.mark.parametrize(("model", "key"), [("13b", "baichuan"), ("llama", "own")])
def test_records_are_learned_as_they_were(models, model, key):
    form = tiny.form(models[model])
    for case in json.loads((tiny.ASSETS / "released-0.1-records.json").read_bytes()):
        assert tiny.shown(form, tiny.encode(form, case["row"])) == case[key]


def test_names_arguments_and_configs():
    assert all(inspect.isclass(pkgutil.resolve_name(name)) for name in RELEASED["names"])
    for name, then in RELEASED["signatures"].items():
        parameters = inspect.signature(pkgutil.resolve_name(name)).parameters.values()
        now = [p.name if p.default is p.empty else f"{p.name}={p.default!r}" for p in parameters]
        later = {name for name, p in zip(now, parameters, strict=True) if p.kind is p.KEYWORD_ONLY}
        # A new keyword cannot move another argument, but it needs a default.
        kept = [name for name in now if name in then or name not in later or "=" not in name]
        assert kept[: len(then)] == then
    assert set(RELEASED["configs"]) <= {path.stem for path in CONFIGS.glob("*.yaml")}

"""The speeds that `doctor` measures, and `plan` reads."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

from lit_sft.__main__ import dispatch
from lit_sft.cli import link_speeds
from lit_sft.cli.doctor import links, processes
from tests.launching import LOOPBACK


def test_two_nodes_measure_both_speeds_and_plan_takes_them(tmp_path, models, monkeypatch, capsys):
    monkeypatch.setattr(processes, "_PRELOADED", ["tests.preload"])  # the fork server is shared
    monkeypatch.setattr(links, "_measure", measure_on_loopback)
    monkeypatch.setenv("LIT_SFT_CACHE", str(tmp_path / "cache"))

    def node(rank):
        (folder := tmp_path / f"node-{rank}").mkdir()
        return list(links.findings(folder, "cpu", 2, links.Nodes(2, rank, f"127.0.0.1:{port}")))

    with processes.reserved_port() as port, ThreadPoolExecutor(2) as pool:
        for findings in pool.map(node, (0, 1)):
            verdicts = [(each.subject, each.verdict) for each in findings]
            assert verdicts == [("within a node", "ok"), ("between nodes", "ok")], findings

    capsys.readouterr()
    arguments = (f"--model.name_or_path={models['13b']}", "--data.max_length=32", "--json")
    dispatch(["plan", *arguments, "--trainer.accelerator=cpu", "--link_speed=7"])
    speeds = json.loads(capsys.readouterr().out)["speeds"]
    measured = link_speeds.saved("cpu")["network_speed"]
    assert measured > 0
    assert speeds["network_speed"] == {"value": measured, "source": "measured"}
    assert speeds["link_speed"] == {"value": 7, "source": "given"}


def measure_on_loopback(*arguments):
    os.environ.update(LOOPBACK)
    links._measure(*arguments)


def test_several_nodes_need_an_address(cli):
    assert "MASTER_ADDR=node0" in cli.refuses("doctor", "--num_nodes=2")

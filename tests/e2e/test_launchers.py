"""Each way of starting the processes."""

import re
import signal
import socket

import psutil
import pytest
from torch.distributed import TCPStore

from lit_sft.cli.doctor.processes import reserved_port
from tests.cases import spare, spare_test
from tests.e2e.faults import callback
from tests.e2e.test_strategies import SGD, assert_same_run
from tests.launching import ROOT, fork_the_worker, until

LAUNCHERS = {
    "torchrun": "torchrun --nproc-per-node 2 --master-port {} -m -- lit_sft",
    "accelerate": "accelerate launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 "
    "--main_process_port {} -m lit_sft",
}


@pytest.mark.parametrize(
    ("launcher", "strategy"),
    [("torchrun", "fsdp"), spare("accelerate", "ddp")],
)
def test_a_launcher(cli, job, alone, launcher, strategy):
    command = LAUNCHERS[launcher].format(cli.port).split()
    said = cli.shell(*command, "fit", "--config", strategy, *job(), *SGD, "--run", "run").text
    assert "on 2 × cpu" in said
    assert_same_run(cli, alone("13b", *SGD))


RECORDER = """
import json, os, sys
with open(f"rank-{os.environ['RANK']}.json", "w") as file:
    json.dump({"environment": dict(os.environ), "arguments": sys.argv[1:]}, file)
"""


@spare_test
def test_deepspeeds_launcher(cli, job, alone):
    """It starts a module that records what it is given. Forked ranks, which need not import
    anything, then run the program with that."""
    (cli.folder / "recorder.py").write_text(RECORDER)
    launcher = ("deepspeed", "--num_gpus", 2, "--master_port", cli.port, "--module", "recorder")
    cli.shell(*launcher, "fit", "--config=zero3", *job(), *SGD, "--run=run")
    first, second = (cli.json(f"rank-{rank}.json") for rank in (0, 1))
    assert first["arguments"][0] == "--local_rank=0"
    assert second["arguments"] == ["--local_rank=1", *first["arguments"][1:]]
    result = cli.launch_in([first["environment"], second["environment"]], *first["arguments"])
    assert result.codes == [0, 0], result.text
    assert "on 2 × cpu" in result.text
    assert_same_run(cli, alone("13b", *SGD))


def on_two_nodes(cli, command, environment, processes=2):
    """Each node has a token cache of its own."""
    nodes = [environment(node) | {"LIT_SFT_CACHE": f"cache-{node}"} for node in "01"]
    result = cli.launch_in(nodes, *command, before=fork_the_worker if processes > 2 else None)
    assert result.codes == [0, 0], result.text
    assert all(any((cli.folder / f"cache-{node}").glob("*.arrow")) for node in "01")
    assert f"on {processes} × cpu" in result.text
    return result.text


def test_two_nodes(cli, job, alone):
    command = ("fit", "--config", "zero2", *job(), *SGD, "--trainer.num_nodes", 2)
    on_two_nodes(cli, (*command, "--run", "run"), lambda node: {"NODE_RANK": node})
    assert_same_run(cli, alone("13b", *SGD))


def slurm(tasks, nodes, **others):
    """What sbatch sets. srun adds SLURM_STEP_ID."""
    values = {"NTASKS": tasks, "NNODES": nodes, "JOB_ID": 7, "JOB_NAME": "lit_sft"}
    values |= {"PROCID": 0, "LOCALID": 0, "NODEID": 0, **others}
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


def test_the_slurm_example_in_the_environment_that_srun_gives(cli, job, alone):
    script = (ROOT / "scripts/slurm.sbatch").read_text()
    line = r'^srun --kill-on-bad-exit=1 (?:python -m )?lit_sft (.*) "\$@"'
    command = re.search(line, script, re.MULTILINE)[1].split()
    tasks = [slurm(2, 1, STEP_ID=0, PROCID=task, LOCALID=task) for task in (0, 1)]
    result = cli.launch_in(tasks, *command, *job(), *SGD, "--run=run", "--trainer.devices=8")
    assert result.codes == [0, 0], result.text
    assert "trainer.devices is 8, but the launcher started 2" in result.text
    assert_same_run(cli, alone("13b", *SGD, "--model.lora.targets=W_pack"))  # as the recipe has


def test_with_one_slurm_task_on_each_node_that_task_starts_the_others(cli, job, alone):
    command = ("fit", "--config=hsdp", *job(), *SGD, "--run=run", "--trainer.devices=2")
    said = on_two_nodes(cli, command, lambda n: slurm(2, 2, STEP_ID=0, PROCID=n, NODEID=n), 4)
    assert "FSDP with replicate 2 × shard 2" in said
    assert_same_run(cli, alone("13b", *SGD))


def test_several_slurm_tasks_without_srun_are_refused(cli, job):
    assert "Put srun before the command" in cli.fails("fit", *job(), env=slurm(4, 1))


def test_a_port_in_use_is_named(cli, job):
    with socket.create_server(("127.0.0.1", 0)) as other_program:
        port = str(other_program.getsockname()[1])
        message = cli.fails("fit", "--config=zero2", *job(), env={"MASTER_PORT": port})
    assert f"port {port}, but another program is using it" in message


def test_a_reserved_port_is_held_and_yet_open_to_the_first_rank():
    with reserved_port() as port:
        with socket.socket() as other, pytest.raises(OSError, match="already in use"):
            other.bind(("127.0.0.1", int(port)))
        assert TCPStore("127.0.0.1", int(port), is_master=True).port == int(port)


def test_deepspeed_takes_the_cpu_when_asked_to_on_a_machine_with_a_gpu(cli, job):
    program = (
        "import torch; torch.cuda.is_available = lambda: True\n"
        "torch.cuda.device_count = lambda: 1\n"
        "import os; os.environ.pop('DS_ACCELERATOR', None)\n"
        "import sys, lit_sft.cli.parser; lit_sft.cli.parser.CLI('fit', sys.argv[1:])\n"
        "import deepspeed; print(deepspeed.get_accelerator().device_name())"
    )
    said = cli.shell("python", "-c", program, "--config=zero2", *job()).out
    assert said.split()[-1] == "cpu"


@pytest.mark.parametrize("strategy", ["zero2", "fsdp+cp"])
def test_the_timeout_reaches_every_group(cli, job, strategy):
    configs = [f"--config={name}" for name in strategy.split("+")]
    fit = ("fit", *configs, *job(), "--trainer.strategy.timeout=4321")
    # New processes, since those that stay keep the groups of earlier jobs.
    cli(*fit, "--trainer.max_steps=1", *callback("Timeouts"), ranks=2 * len(configs), fresh=True)
    timeouts = cli.json("timeouts.json")
    assert len(timeouts) > 1
    assert set(timeouts) == {4321}


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(("victim", "name"), [(0, "SIGTERM"), (0, "SIGKILL"), (1, "SIGKILL")])
def test_its_own_processes_all_end(cli, job, victim, name):
    endless = ("--trainer.devices=2", "--trainer.max_epochs=9999", "--run=run")
    checkpoint = cli.folder / "run/checkpoints/last.ckpt"
    with cli.background("fit", *job(), *endless, before=fork_the_worker) as (first, log):
        until(lambda: checkpoint.exists() or not first.is_alive(), seconds=200)
        ranks = [psutil.Process(first.pid), *psutil.Process(first.pid).children()]
        ranks[victim].send_signal(signal.Signals[name])
        until(lambda: all(map(has_ended, ranks)))
        first.join()
    assert first.exitcode != 0
    assert "Traceback" not in log.read_text()
    if (victim, name) != (0, "SIGKILL"):
        assert "--ckpt_path last" in log.read_text()
    cli("test", "--run", "run", "--ckpt_path", "last", "--trainer.devices=1")
    assert len(cli.predictions("run/test")) == 7

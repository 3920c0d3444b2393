"""A run that has learned a few answers by heart, in a format and with an instruction of its own."""

import json
from contextlib import chdir
from pathlib import Path

import pytest

from lit_sft import Generation, Lora
from tests import tiny
from tests.launching import Launcher
from tests.python_job import PythonJob

TOOL = {"type": "function", "function": {"name": "ships"}}
CALL = {"type": "function", "function": {"name": "ships", "arguments": '{"at": "雨"}'}}
LEARNED = [
    tiny.dialogue("rain", "<think>\ntrains\n</think>\n\nat noon 雨 stops"),
    tiny.dialogue("town", "<think>\nin\n</think>\n\nthe ships"),
    {
        "tools": [TOOL],
        "messages": [
            *tiny.say(("user", "stops")),
            {"role": "assistant", "content": "the", "reasoning": "at", "tool_calls": [CALL]},
        ],
    },
]
QUESTIONS = ["rain", "town", *(row["input"] for row in tiny.records(14))]


@pytest.fixture(scope="session")
def learned(tmp_path_factory):
    """Its folder has `run`, and in `predicted` the answers to QUESTIONS."""
    cli = Launcher(tmp_path_factory.mktemp("learned"))
    model = tiny.other("llama", cli.folder / "base", max_position_embeddings=512)
    with chdir(cli.folder):
        job = PythonJob(model, {"train": tiny.write(Path("rows.json"), LEARNED), "val_size": 0})
        lora, generation = Lora(targets="all", rank=16, dropout=0), Generation(100)
        module = job.module(lora=lora, learning_rate=0.01, generation=generation)
        data = job.data(chat_template=tiny.template("thinking"), instruction="in", max_length=400)
        job.ours(max_epochs=-1, max_steps=120, run="run").fit(module, data)
        Path("questions.json").write_text(json.dumps([{"input": text} for text in QUESTIONS]))
    cli("predict", "--run=run", "--data.predict=questions.json")
    (cli.folder / "run/predict").rename(cli.folder / "predicted")
    return cli

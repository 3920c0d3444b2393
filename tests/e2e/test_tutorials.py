"""The tutorials' commands, as they are written, on tiny models and a few records."""

import io
import re
import runpy
import shlex
import shutil
from contextlib import ExitStack
from unittest.mock import patch

import pytest

from lit_sft.__main__ import dispatch
from tests import tiny
from tests.cases import RUNS_ALL
from tests.launching import ROOT

TUTORIALS = ROOT / "docs/tutorials"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
BAICHUAN = "baichuan-inc/Baichuan2-13B-Chat"
MOST_RANKS = 3
# What is added to a command so that it takes a second, and not minutes
SHORTER = {
    "fit": ["--data.max_samples=12", "--trainer.max_steps=2", "--trainer.accelerator=cpu"],
    "prepare": ["--corpora=csl", "--csl=csl.json", "--train_size=12", "--test_size=4"],
    "doctor": ["--accelerator=cpu", "--strategies=ddp"],
}
SHORT_ANSWERS = "--model.generation.max_new_tokens=9"


def blocks(page):
    """The language and the code of each block."""
    return re.findall(r"^```(\w+)\n(.*?)^```", (TUTORIALS / page).read_text(), re.S | re.M)


def commands(code):
    return [shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines()]


class Reader:
    """Follows a tutorial: saves the files that it shows, and runs its commands."""

    def __init__(self, cli, servers):
        self.cli, self.servers, self.server = cli, servers, None
        self.ranks = 1  # of the last `fit`, whose run `test` then loads on as many
        self.printed = {}  # by the name of a script

    def follow(self, page):
        for language, code in blocks(page):
            if language in ("python", "yaml"):
                (self.cli.folder / re.match(r"# (\S+)\n", code)[1]).write_text(code)
            elif language == "bash":
                for words in commands(code):
                    self.run(words)

    def run(self, words):
        match words:
            case ["pip", "install", *_]:
                pass  # the tests' environment has every extra
            case ["python", script]:
                self.printed[script] = self.run_script(self.cli.folder / script)
            case ["echo", line, "|", "lit_sft", *arguments]:
                self.cli.call(with_input, line, arguments)
            case ["lit_sft", "serve", *arguments]:
                serving = self.cli.serving(*arguments, "--kernels=plain")
                self.server = self.servers.enter_context(serving)
            case ["lit_sft", "doctor", *arguments]:
                if RUNS_ALL:  # it is slow, and has tests of its own
                    self.cli.shell("lit_sft", "doctor", *arguments, *SHORTER["doctor"])
            case ["lit_sft", "fit", *arguments]:
                self.fit(arguments)
            case ["lit_sft", "test", *arguments]:
                self.cli("test", *arguments, "--data.max_samples=4", ranks=self.ranks)
            case ["lit_sft", command, *arguments]:
                self.cli(command, *arguments, *SHORTER.get(command, []))
            case _:
                pytest.fail(f"The test cannot run {shlex.join(words)}.")

    def fit(self, arguments):
        ranks = 1
        if "--trainer.devices" in arguments:
            ranks = int(arguments[arguments.index("--trainer.devices") + 1])
            ranks = ranks if ranks <= MOST_RANKS else 2
        short = [*SHORTER["fit"], f"--trainer.devices={ranks}"]
        if "extract.yaml" not in arguments:  # its client needs an entire JSON object
            short.append(SHORT_ANSWERS)
        self.cli("fit", *arguments, *short, ranks=ranks)
        self.ranks = ranks

    def run_script(self, script):
        if self.server:
            script.write_text(script.read_text().replace("http://127.0.0.1:8000", self.server.url))
        return self.cli.call(runpy.run_path, str(script)).out


def with_input(line, arguments):
    with patch("sys.stdin", io.StringIO(f"{line}\n")):
        dispatch(arguments)


@pytest.fixture
def reader(cli, models):
    """In a folder where the hub's names are local folders, which lit_sft prefers."""
    shutil.copytree(ROOT / "examples", cli.folder / "examples")
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 1024}
    tiny.other("llama", cli.folder / SMALL_MODEL, **heads, hidden_size=36)
    tiny.other("llama", cli.folder / LARGER_MODEL, **heads, hidden_size=72)
    shutil.copytree(models["13b"], cli.folder / BAICHUAN)
    with ExitStack() as servers:
        yield Reader(cli, servers)


def test_headlines(cli, reader):
    papers = [{"abstract": f"rain {n}", "title": f"ships {n}"} for n in range(16)]
    tiny.write(cli.folder / "csl.json", papers)
    reader.follow("headlines.md")
    assert "rouge-l" in (cli.folder / "logs/headlines/comparison.html").read_text()
    assert len(cli.lines("logs/baichuan2/test")) == 4


def test_classify(cli, reader):
    reader.follow("classify.md")
    answers = {line["predict"] for line in cli.lines("logs/classify/test")}
    assert answers <= {"billing", "defect", "delivery", "return"}
    assert "predict_json-match" in cli.json("logs/extract/test/predict_results.json")
    assert re.match(r"category='\w+' product=.+ order=(\d{5}|None)\n", reader.printed["client.py"])


def test_chatbot(cli, reader):
    reader.follow("chatbot.md")
    chats = (cli.folder / "data/chats-train.jsonl").read_text()
    assert "[email]" in chats
    assert "@" not in chats
    assert "No idea" not in chats
    assert "predict_reward-accuracy" in cli.json("logs/chatbot-dpo/test/predict_results.json")


def test_reward(cli, reader):
    reader.follow("reward.md")
    assert "predict_reward" in cli.json("logs/numbers/test/predict_results.json")
    assert "val/divergence" in cli.json("logs/distilled/train_results.json")


def test_scale_up(reader):
    reader.follow("scale-up.md")
    losses = [float(line.split()[1]) for line in reader.printed["losses.py"].splitlines()]
    assert losses == pytest.approx([losses[0]] * 6, abs=1.1e-4)


@pytest.mark.parametrize("page", ["headlines", "scale-up"])
def test_a_translation_has_the_same_code(page):
    def code(name):
        return [block for block in blocks(name) if block[0] != "text"]

    assert code(f"{page}.zh.md") == code(f"{page}.md")

import gc
import json
import logging
import os
import subprocess
import sys
from contextlib import chdir, suppress
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from lit_sft.console import warn_once
from tests import memo, tiny
from tests.launching import GC_THRESHOLD, Group, Launcher

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    # When processes outnumber cores, gloo's thread wakes up, displaces the thread whose lock it
    # needs, and spins. Under this policy, which children inherit, a waking thread waits its turn.
    with suppress(AttributeError, OSError):  # only Linux has it, and not in every sandbox
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_modifyitems(items):
    # The slowest files go first, so that the workers finish at about the same time.
    order = {"e2e": 0, "training": 1, "tests": 2, "inference": 3, "memory": 4, "data": 5}
    items.sort(key=lambda item: order.get(item.path.parent.name, len(order)))
    for item in items:
        if "e2e" in item.path.parts:
            item.add_marker("e2e")
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


def pytest_collection_finish():
    gc.freeze()  # so that a collection need not walk all that the tests have imported
    gc.set_threshold(GC_THRESHOLD)


@pytest.fixture(scope="session", autouse=True)
def _own_caches(tmp_path_factory):
    os.environ["LIT_SFT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    own = tmp_path_factory.getbasetemp()
    shared = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "memo"
    shared.mkdir(exist_ok=True)
    os.environ[memo.FOLDER] = str(shared)


@pytest.fixture(autouse=True)
def _memo_where_safe(request):
    patches = "monkeypatch" in request.fixturenames
    memo.enabled = not patches and request.path.parent.name not in ("memory", "ops")
    yield
    memo.enabled = True


@pytest.fixture(scope="module", autouse=True)
def _no_idle_ranks(request):
    """Ranks poll while they wait, so they are ended before the files that do not need them."""
    if "e2e" not in request.path.parts:
        Group.end(2, 3, 4)


@pytest.fixture(autouse=True)
def _freeze_what_earlier_tests_left():
    """lit_sft collects garbage whenever it drops a model, which would walk all of that again."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def in_tmp_path(tmp_path):
    """Makes `tmp_path` the working folder. Unlike `monkeypatch.chdir`, it leaves `memo` on."""
    with chdir(tmp_path):
        yield


@pytest.fixture(scope="session")
def reference():
    if not (folder := os.environ.get("LIT_SFT_REFERENCE_DATA")):
        pytest.skip("needs the reference data: set LIT_SFT_REFERENCE_DATA to its folder")
    return Path(folder)


@pytest.fixture(scope="session")
def end_to_end(reference):
    return json.loads((reference / "baichuan2/end-to-end.json").read_bytes())


@pytest.fixture(scope="session")
def real_tokenizer_models(reference, tmp_path_factory):
    """Seeded random weights in the published layout, with Baichuan's own tokenizer."""
    folder = tmp_path_factory.mktemp("published")
    for size in ("7b", "13b"):
        script = reference / "tools/make_checkpoint.py"
        subprocess.run([sys.executable, script, size, folder / size], check=True, timeout=120)
    return {size: str(folder / size) for size in ("7b", "13b")}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Tiny models with tokenizers, by name: 7b, 13b, llama, tied (a Llama) and qwen3.

    `brief` is a Llama whose sampled answers soon end, and `teacher` a wider model for it.
    """
    folder = tmp_path_factory.mktemp("models")
    return {
        "7b": tiny.baichuan("7b", folder / "7b"),
        "13b": tiny.baichuan("13b", folder / "13b"),
        "llama": tiny.other("llama", folder / "llama"),
        "brief": tiny.other("llama", folder / "brief", eos_token_id=list(range(1, 60))),
        "teacher": tiny.other("qwen3", folder / "teacher", hidden_size=48),
        "tied": tiny.other("llama", folder / "tied", tie_word_embeddings=True),
        "qwen3": tiny.other(
            "qwen3",
            folder / "qwen3",
            tie_word_embeddings=True,
            attention_bias=True,
            intermediate_size=63,
        ),
    }


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")
    test = tiny.records(6, seed=2)
    splits = {"train": tiny.records(19), "val": tiny.records(2, seed=1), "test": [*test, test[0]]}
    return {name: tiny.write(folder / f"{name}.json", rows) for name, rows in splits.items()}


@pytest.fixture(scope="session")
def preferences(tmp_path_factory):
    """Files like those of `files`, of `pairs` and of `ratings`."""
    folder = tmp_path_factory.mktemp("preferences")
    sizes = {"train": 17, "val": 3, "test": 5}
    return {
        make.__name__: {
            split: tiny.write(folder / f"{make.__name__}-{split}.json", make(count, seed))
            for seed, (split, count) in enumerate(sizes.items())
        }
        for make in (tiny.pairs, tiny.ratings)
    }


@pytest.fixture(scope="session")
def job(models, files):
    """Arguments for six steps in two epochs. Each epoch ends on a step of three records."""

    def arguments(model="13b"):
        return [
            *("--model.name_or_path", models[model], "--model.generation.max_new_tokens", 5),
            *("--data.train", files["train"], "--data.val", files["val"]),
            *("--data.test", files["test"], "--data.max_length", 96),
            *("--data.global_batch_size", 8, "--data.micro_batch_size", 2),
            *("--trainer.max_epochs", 2, "--trainer.accelerator", "cpu"),
            *("--model.learning_rate", 0.002),
        ]

    return arguments


@pytest.fixture
def logged(caplog):
    """What lit_sft says in this process, though an earlier test may have heard the same."""
    warn_once.cache_clear()
    with caplog.at_level(logging.INFO, "lit_sft"):
        yield caplog


@pytest.fixture
def cli(tmp_path):
    return Launcher(tmp_path)

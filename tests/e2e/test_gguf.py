"""GGUF exports in llama.cpp itself. Their depths are the only ones that it gives positions."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import gguf
import pytest

from lit_sft import Assistant, Generation, Lora
from lit_sft.cli.doctor.processes import reserved_port
from lit_sft.cli.export import export
from tests import tiny
from tests.launching import until
from tests.python_job import PythonJob

SERVER = shutil.which("llama-server")
needs_llama_cpp = pytest.mark.skipif(
    not SERVER, reason="needs llama-server on PATH, such as that of conda-forge's llama.cpp"
)


@contextmanager
def llama_server(model):
    """Gives a function that posts to it."""
    with reserved_port() as port:
        pass
    # By default it rounds keys and values to half precision, which would turn a near tie.
    exact = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
    command = [SERVER, "-m", model, "--host", "127.0.0.1", "--port", port, "-t", "1", *exact]
    log = Path("llama-server.log")

    def post(path, **body):
        url, direct = f"http://127.0.0.1:{port}/{path}", build_opener(ProxyHandler({}))
        with direct.open(url, json.dumps(body).encode(), timeout=60) as response:
            return json.load(response)

    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            until(lambda: b"server is listening" in log.read_bytes() or process.poll() is not None)
            assert process.poll() is None, log.read_text(errors="replace")
            yield post
        finally:
            process.kill()


@needs_llama_cpp
@pytest.mark.parametrize(("size", "layers"), [("7b", 32), ("13b", 40)])
def test_llama_cpp_gives_our_ids_and_greedy_text(reference, tmp_path, monkeypatch, size, layers):
    monkeypatch.chdir(tmp_path)
    script, sizes = reference / "tools/make_checkpoint.py", (f"--layers={layers}", "--hidden=96")
    subprocess.run([sys.executable, script, size, "base", *sizes], check=True, timeout=120)
    rows = json.loads((reference / "csl/test.json").read_bytes())
    texts = [f"{row['instruction']}\n{row['input']}" for row in rows]
    train = tiny.write(Path("rows.json"), tiny.with_new_tokens(4))
    job = PythonJob(str(tmp_path / "base"), {"train": train, "val_size": 0})
    new_tokens = tiny.NEW_TOKENS if size == "13b" else None
    options = {"lora": Lora(dropout=0), "generation": Generation(8), "new_tokens": new_tokens}
    job.fit(module=job.module(learning_rate=0.02, **options), max_epochs=1, run="run")
    export(out="out", run="run", format="gguf", dtype="f32")

    assistant = Assistant("run")
    form = assistant._model.format
    dialogues = [tiny.say(("user", text[:60])) for text in texts[:3]]
    turns = (("user", " rain <正午>"), ("assistant", "雨"), ("user", "[SHIPS]?"))
    dialogues.append(tiny.say(("system", "简短。"), *turns))
    with llama_server("out/model.gguf") as post:
        for messages in (*(tiny.say(("user", text)) for text in texts[:100]), dialogues[-1]):
            prompt = post("apply-template", messages=messages)["prompt"]
            ids = post("tokenize", content=prompt, add_special=True)["tokens"]
            row = {"messages": [*messages, *tiny.say(("assistant", "."))]}
            assert ids == form.prompt(tiny.record(row)).ids
        # No temperature is given, since the file has the run's decoding.
        replies = [post("v1/chat/completions", messages=m, max_tokens=8) for m in dialogues]
    theirs = [reply["choices"][0]["message"]["content"] for reply in replies]
    assert theirs == assistant.generate(dialogues)
    assert theirs[0] != Assistant(model="base").generate(dialogues[0], max_new_tokens=8)


def test_each_dtype_and_what_is_refused(cli, alone, models, monkeypatch):
    for model, advice in (("13b", "only if it has 40 layers"), ("llama", "convert_hf_to_gguf.py")):
        run = alone(model).folder / "run"
        assert advice in cli.refuses("export", "--run", run, "--out=out", "--format=gguf")
    assert "needs --format gguf" in cli.refuses("export", "--out=out", "--dtype=q8_0")
    assert not os.listdir(cli.folder)

    monkeypatch.chdir(cli.folder)
    base = tiny.deep_baichuan(models["7b"], cli.folder / "base")
    job = PythonJob(base, {"train": tiny.write(Path("rows.json"), tiny.records(2)), "val_size": 0})
    job.fit(max_epochs=1, run="run")
    for dtype, kinds in (("bf16", {"BF16"}), ("f16", {"F16"}), ("q8_0", {"Q8_0", "F16"})):
        export(out=dtype, run="run", format="gguf", dtype=dtype)
        tensors = gguf.GGUFReader(f"{dtype}/model.gguf").tensors
        assert {tensor.tensor_type.name for tensor in tensors} == {"F32", *kinds}
        if SERVER:
            with llama_server(f"{dtype}/model.gguf") as post:
                reply = post("completion", prompt=[5, 6, 7], n_predict=1, return_tokens=True)
            assert (
                reply["tokens"]
                == tiny.generate(tiny.load(base), [tiny.sample([5, 6, 7], [])], Generation(1), [])[
                    0
                ][0]
            )
    assert Path("f16/Modelfile").read_text().startswith("FROM ./model.gguf\nTEMPLATE")

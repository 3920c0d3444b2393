"""GGUF exports in llama.cpp itself. Their depths are the only ones that it gives positions."""

import json
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import gguf
import pytest
import torch
from sentencepiece import SentencePieceProcessor
from transformers import AutoConfig, AutoModelForCausalLM

from lit_sft import Assistant, Generation, Lora
from lit_sft.cli.doctor.processes import reserved_port
from lit_sft.cli.export import export
from lit_sft.data.batches.packing import pack
from lit_sft.inference.variant import read_messages
from tests import tiny
from tests.launching import until
from tests.python_job import PythonJob

SERVER = shutil.which("llama-server")
needs_llama_cpp = pytest.mark.skipif(
    not SERVER, reason="needs llama-server on PATH, such as that of conda-forge's llama.cpp"
)
pytestmark = pytest.mark.usefixtures("in_tmp_path")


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


def train(size, tokenizer, instruction=None, **options):
    """A run on a thin model of that size's depth. Only `down_proj`'s rows are no multiple of 32."""
    shape = {"hidden_size": 96, "intermediate_size": 48, "num_attention_heads": 6}
    shape |= {"vocab_size": len(SentencePieceProcessor(str(tokenizer))), "initializer_range": 0.1}
    rope = {"num_hidden_layers": 32, "max_position_embeddings": 4096}
    shape |= rope if size == "7b" else {"num_hidden_layers": 40}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("baichuan", **shape))
    # With even rows, a head that is not normalised would choose the same tokens.
    model.lm_head.weight.data *= torch.rand(shape["vocab_size"], 1) + 0.1
    model.model.embed_tokens.weight.data *= 10
    model.save_pretrained("base")
    shutil.copy(tokenizer, "base")
    rows = tiny.write(Path("rows.json"), tiny.with_new_tokens(2))
    data = {"train": rows, "val_size": 0, "instruction": instruction}
    job = PythonJob(str(Path("base").resolve()), data)
    module = job.module(lora=Lora(), learning_rate=0.02, generation=Generation(8), **options)
    job.fit(module=module, max_epochs=1, run="run")
    return Assistant("run")


def check_ids_and_text(post, assistant, dialogues, generated):
    lm, variant = assistant._model.lm, assistant._variant
    for messages in dialogues:
        prompt = post("apply-template", messages=messages)["prompt"]
        ids = post("tokenize", content=prompt, add_special=True)["tokens"]
        assert ids == variant.format.prompt(variant.record(read_messages(messages))).ids
    # No temperature is given, since the file has the run's decoding.
    theirs = post("completion", prompt=ids, n_predict=8, return_tokens=True)["tokens"]
    assert [theirs] == tiny.generate(lm, [tiny.sample(ids, [])], Generation(8), [])[0]
    for messages in generated:
        reply = post("v1/chat/completions", messages=messages, max_tokens=8)["choices"][0]
        # Its chat route drops the space at the start of an answer.
        assert reply["message"]["content"] == assistant.generate(messages).lstrip()


TURNS = tiny.say(
    ("system", "简短。"),
    ("user", " rain <正午>"),
    ("assistant", "雨"),
    ("user", "[SHIPS] at noon?"),
)


@needs_llama_cpp
def test_the_13b_with_the_real_tokenizer_and_new_tokens(reference):
    tokenizer = reference / "baichuan2/published/tokenizer.model"
    assistant = train("13b", tokenizer, '写"标题"\n{{ %}', new_tokens=tiny.NEW_TOKENS)
    export(out="out", run="run", format="gguf", dtype="f32")
    rows = json.loads((reference / "csl/test.json").read_bytes())[:100]
    dialogues = [tiny.say(("user", f"{row['instruction']}\n{row['input']}")) for row in rows]
    with llama_server("out/model.gguf") as post:
        check_ids_and_text(post, assistant, [*dialogues, TURNS], [*dialogues[:2], TURNS])


@needs_llama_cpp
def test_the_7b_in_each_dtype(models):
    assistant = train("7b", f"{models['7b']}/tokenizer.model")
    sample = tiny.sample(
        assistant._variant.format.prompt(tiny.record({"messages": TURNS})).ids, [2]
    )
    ours = assistant._model.lm.answers(pack([sample])).logits()[0].log_softmax(0)
    for dtype, kinds, error in (
        ("f32", {"F32"}, 1e-3),
        ("f16", {"F32", "F16"}, 0.02),
        ("bf16", {"F32", "BF16"}, 0.1),
        ("q8_0", {"F32", "Q8_0", "F16"}, 0.2),
    ):
        export(out=dtype, run="run", format="gguf", dtype=dtype)
        assert {t.tensor_type.name for t in gguf.GGUFReader(f"{dtype}/model.gguf").tensors} == kinds
        with llama_server(f"{dtype}/model.gguf") as post:
            if dtype == "f32":
                check_ids_and_text(post, assistant, [TURNS], [])
            reply = post(
                "completion",
                prompt=sample.ids[:-1],
                n_predict=1,
                n_probs=20,
                grammar='root ::= "a"',
            )
        for entry in reply["completion_probabilities"][0]["top_logprobs"]:
            assert entry["logprob"] == pytest.approx(ours[entry["id"]].item(), abs=error)
    modelfile = Path("f16/Modelfile").read_text()
    assert modelfile.startswith("FROM ./model.gguf\nTEMPLATE")
    assert "PARAMETER temperature 0\n" in modelfile


def test_what_is_refused(cli, alone):
    for model, advice in (("13b", "only if it has 40 layers"), ("llama", "convert_hf_to_gguf.py")):
        run = alone(model).folder / "run"
        assert advice in cli.refuses("export", "--run", run, "--out=out", "--format=gguf")
    assert "needs --format gguf" in cli.refuses("export", "--out=out", "--dtype=q8_0")
    assert not list(cli.folder.iterdir())

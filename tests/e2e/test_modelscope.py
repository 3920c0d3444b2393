"""ModelScope's own client, against a server on loopback that answers its requests."""

import hashlib
import json
import shutil
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch
from urllib.parse import parse_qsl, urlsplit

from tests import tiny

MODEL, DATA = "modelscope://owner/model", "modelscope://datasets/owner/data"


@contextmanager
def serve(root):
    """Gives the client's variables, and the files asked for. A repository is the folder
    `models/OWNER/NAME@REVISION`, or the same under `datasets`."""
    asked = []

    def answer(path, query):
        name, _, listing = path.removeprefix("/api/v1/").partition("/repo")
        folder = root / f"{name}@{query['Revision']}"
        if not folder.is_dir():
            return None
        if not listing:
            asked.append(query["FilePath"])
            return (folder / query["FilePath"]).read_bytes()
        assert listing == ("/tree" if name.startswith("datasets") else "/files")
        entries = [
            {"Path": str(file.relative_to(folder)), "Type": "tree"}
            | (describe(file.read_bytes()) if file.is_file() else {})
            for file in folder.rglob("*")
        ]
        return json.dumps({"Code": 200, "Data": {"Files": entries}}).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            address = urlsplit(self.path)
            content = answer(address.path, dict(parse_qsl(address.query)))
            self.send_response(404 if content is None else 200)
            self.send_header("Content-Length", len(content or b""))
            self.end_headers()
            self.wfile.write(content or b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        environment = {
            "MODELSCOPE_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "MODELSCOPE_CACHE": str(root / "cache"),
            "MODELSCOPE_HOME": str(root / "home"),
            "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",  # or it asks a cloud's metadata service
            "MODELSCOPE_REPO_TREE_PAGE_MAX_ATTEMPTS": "1",
            "NO_PROXY": "127.0.0.1",
        }
        try:
            yield environment, asked
        finally:
            server.shutdown()


def describe(content):
    return {"Type": "blob", "Size": len(content), "Sha256": hashlib.sha256(content).hexdigest()}


def test_a_model_and_data_by_name_and_then_from_the_cache(cli, job, alone, models, files):
    root = cli.folder / "modelscope"
    model = shutil.copytree(models["13b"], root / "models/owner/model@v1.0.2")
    (model / "modeling_baichuan.py").write_text("raise SystemExit('it has run')")
    (data := root / "datasets/owner/data@master/data").mkdir(parents=True)
    for split, path in files.items():
        shutil.copy(path, data / f"{split}.json")
    named = [f"--model.name_or_path={MODEL}", "--model.revision=v1.0.2", f"--data.train={DATA}"]
    named += ["--data.val=null", "--data.test=null"]
    with serve(root) as (env, asked):
        cli("fit", *job(), *named, "--run=run", "--trainer.devices=2", ranks=2, env=env)
        wrong = cli.fails("check", "--config=demo", f"--model.name_or_path={MODEL}", env=env)
    assert tiny.distance(cli.adapter("run"), alone("13b").adapter("run")) < 1e-5
    assert "data/val.json" in asked
    assert not {"modeling_baichuan.py", "data/test.json"} & set(asked)
    assert "Could not fetch owner/model from ModelScope" in wrong
    assert "Check the name and the revision" in wrong

    said = cli("validate", "--run=run", env=env).text
    assert "ModelScope does not answer. Using the cached owner/model" in said
    assert "Could not fetch owner/data" in cli.fails("test", "--run=run", env=env)


def test_a_missing_client_is_named(cli):
    with patch.dict(sys.modules, modelscope_hub=None):
        message = cli.refuses("check", "--config=demo", f"--model.name_or_path={MODEL}")
    assert "pip install 'lit_sft[modelscope]'" in message

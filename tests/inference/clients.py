"""OpenAI's own client, and the real server in a thread of the test's process, on loopback."""

import http.client
import json
import socket
import threading
from contextlib import closing, contextmanager
from types import SimpleNamespace

import openai

from lit_sft.inference.loaded import LoadedModel
from lit_sft.inference.model_source import ModelSource
from lit_sft.inference.server.access import Access
from lit_sft.inference.server.app import Api
from tests import tiny

KEY = "12345"


@contextmanager
def serving(source, access=None):
    """`source` is a `ModelSource`, or the folder of a model, which gets the name "run"."""
    if not isinstance(source, ModelSource):
        source = ModelSource.resolve(None, None, source, None)
        source.name = "run"
    model = LoadedModel(source, "cpu")
    api = Api(model, access or Access(), max_queue=256, max_body_bytes=1 << 20)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        thread = threading.Thread(target=api.run, args=(listener,), daemon=True)
        thread.start()
        try:
            url = f"http://127.0.0.1:{address[1]}"
            yield SimpleNamespace(url=url, address=address, model=model, api=api)
        finally:
            api.stop()
            thread.join(30)


def client_of(server, key=KEY):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=key, max_retries=0, timeout=60, http_client=direct
    )


def ask(client, text, model="run", **options):
    messages = tiny.say(("user", text)) if isinstance(text, str) else text
    return client.chat.completions.create(model=model, messages=messages, **options)


def answer(client, text, **options):
    return ask(client, text, **options).choices[0].message.content


def streamed(client, text, **options):
    """The text, the reasoning and the finish reason."""
    choices = [chunk.choices[0] for chunk in ask(client, text, stream=True, **options)]
    parts = ("content", "reasoning_content")
    texts = ["".join(getattr(c.delta, part, None) or "" for c in choices) for part in parts]
    assert not any(choice.finish_reason for choice in choices[:-1])
    return *texts, choices[-1].finish_reason


def send(server, body=None, path="/v1/chat/completions", **headers):
    """Without the client, which would not send what is malformed."""
    with closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)) as own:
        own.request(
            "POST" if body else "GET", path, body, {"Authorization": f"Bearer {KEY}"} | headers
        )
        response = own.getresponse()
        return response.status, json.loads(response.read())

"""A web page cannot use a local server, and a slow or large request cannot hold it up."""

import json
import socket
from contextlib import ExitStack

import httpx2
import pytest

from lit_sft.inference.server import app
from lit_sft.inference.server.access import Access
from tests import tiny
from tests.inference.clients import KEY, send, serving
from tests.launching import until

BODY = json.dumps({"messages": tiny.say(("user", "rain")), "max_tokens": 1}).encode()
PAGE = "https://page.example"


@pytest.fixture(scope="module")
def server(models):
    with serving(models["llama"]) as server:
        yield server


def test_a_foreign_host_or_origin_is_refused(server):
    for host in (
        "page.example",
        "localhost.page.example:80",
        "127.0.0.1.page.example",
        "192.0.2.1",
    ):
        for path in ("/v1/models", "/health"):
            status, reply = send(server, path=path, Host=host)
            assert (status, "--allow_hosts" in reply["error"]["message"]) == (403, True)
    for origin in (PAGE, "null", "", "http://localhost:3000"):
        status, reply = send(server, BODY, Origin=origin, **{"Content-Type": "text/plain"})
        assert (status, "--allow_origins" in reply["error"]["message"]) == (403, True)
    as_curl = {"Content-Type": "application/x-www-form-urlencoded"}
    for headers in (as_curl, {"Host": "LOCALHOST:1"}, {"Host": "[::1]:1"}, {"Origin": server.url}):
        assert send(server, BODY, **headers)[0] == 200


def test_named_hosts_and_pages_may_use_it(models):
    with serving(models["llama"], Access(None, ["Proxy.example:443"], [f"{PAGE}/"])) as server:
        assert send(server, BODY, Host="proxy.example")[0] == 200
        assert send(server, BODY, Host="proxy.example", Origin="http://proxy.example")[0] == 403
        with httpx2.Client(base_url=server.url, headers={"Origin": PAGE}, trust_env=False) as page:
            asks = {"Access-Control-Request-Method": "POST"}
            preflight = page.options("/v1/chat/completions", headers=asks)
            for reply in (preflight, page.post("/v1/chat/completions", content=BODY)):
                assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (
                    200,
                    PAGE,
                )


def test_with_a_key_the_key_decides(models):
    with serving(models["llama"], Access(KEY)) as server:
        assert send(server, BODY, Host="proxy.example", Origin=PAGE)[0] == 200
        assert send(server, BODY, Origin=PAGE, Authorization="")[0] == 401


@pytest.mark.parametrize("earlier", [b"", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"])
def test_half_sent_headers_time_out(server, monkeypatch, earlier):
    monkeypatch.setattr(app, "_HEADERS_TIMEOUT", 0.5)
    with socket.create_connection(server.address, timeout=30) as own:
        own.sendall(earlier)
        received = b""
        while earlier and not received.endswith(b"}"):
            received += own.recv(4096)
        own.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: loc")
        assert own.recv(4096) == b""


def test_unfinished_bodies_are_bounded_and_lock_no_one_out(server):
    start = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000000\r\n\r\n"
    with ExitStack() as stack:
        for _ in range(40):
            last = stack.enter_context(socket.create_connection(server.address, timeout=30))
            last.sendall(start + b" " * 999_000)
            assert send(server, BODY)[0] == 200
        assert last.recv(4096).startswith(b"HTTP/1.1 503")
        assert server.api._unfinished_bytes < 18 << 20
    until(lambda: server.api._unfinished_bytes == 0)


@pytest.mark.parametrize(("count", "as_text"), [(17_000, False), (1001, False), (17_000, True)])
def test_too_many_tool_calls_are_refused_by_their_number(server, count, as_text):
    calls = [{"name": "a"}] * count
    called = {"role": "assistant", "tool_calls": json.dumps(calls) if as_text else calls}
    body = {"messages": [*tiny.say(("user", "rain")), called, *tiny.say(("user", "and"))]}
    status, reply = send(server, json.dumps(body).encode())
    assert status == 400
    assert f"{count:,}" in reply["error"]["message"]
    assert "the limit is" in reply["error"]["message"]

"""`lit_sft serve`: checking its options, loading the model and starting the server."""

import os
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from lit_sft.console import log
from lit_sft.errors import UserError, require
from lit_sft.inference.loaded import LoadedModel
from lit_sft.inference.model_source import ModelSource
from lit_sft.ops.kernels import KernelChoice

_KEY_VARIABLE = "LIT_SFT_API_KEY"


def serve(
    run: str | None = None,
    ckpt_path: str | None = None,
    model: str | None = None,
    adapter: str | list[str] | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    name: str | None = None,
    precision: str | None = None,
    max_batch_size: int | None = None,
    max_queue: int = 256,
    max_body_bytes: int = 1 << 20,
    allow_hosts: str | list[str] | None = None,
    allow_origins: str | list[str] | None = None,
    kernels: KernelChoice | None = None,
) -> None:
    """Serve a run's model, a base model, an adapter or an export through OpenAI's API.

    Args:
        run: The run's folder. By default the latest.
        ckpt_path: Use this checkpoint (best, last or a file), and not the run's final weights.
        model: Use a base model or an exported model, instead of a run.
        adapter: A PEFT adapter. By default it is applied to the base model that it names.
            Repeat it as NAME=PATH to serve several adapters, and their base.
        host: The address to listen on. The default accepts only this machine.
        port: The port to listen on. 0 picks a free one.
        api_key: The key that clients must send. By default LIT_SFT_API_KEY, if that is set.
        name: The model's name in requests. By default its folder's name, or its hub name.
            With NAME=PATH, this names the base.
        precision: 32-true, bf16-mixed or 16-mixed.
        max_batch_size: The most requests to generate together. The default depends on the device.
        max_queue: How many more requests may wait. Further requests get a 503.
        max_body_bytes: The size limit of a request's body.
        allow_hosts: More host names to accept in requests, such as that of a reverse proxy.
        allow_origins: The web pages that may use the server, such as http://localhost:3000.
        kernels: Set to plain to start sooner, without compiling. By default the run's.
    """
    require(
        find_spec("fastapi") and find_spec("uvicorn"),
        "serve needs FastAPI and uvicorn. Install the extra: pip install 'lit_sft[serve]'",
    )
    from lit_sft.inference.server.access import ANY, Access, is_loopback
    from lit_sft.inference.server.app import Api

    require(max_batch_size is None or max_batch_size > 0, "--max_batch_size must be 1 or more.")
    require(max_queue >= 0, "--max_queue must be 0 or more.")
    require(max_body_bytes > 0, "--max_body_bytes must be 1 or more.")
    api_key = api_key or os.environ.get(_KEY_VARIABLE)
    require(
        not api_key or (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()),
        "No client could send this API key. Use printable ASCII, with no space at either end.",
    )
    hosts, origins = _split(allow_hosts), _split(allow_origins)
    for origin in origins:
        require(
            origin == ANY or "://" in origin,
            f"--allow_origins has {origin}. Give the page's scheme too, as in https://{origin}.",
        )
    with _bind(host, port) as listener:  # bind first, because loading may take minutes
        address, port = listener.getsockname()[:2]
        if not api_key and not is_loopback(address):
            log.warning(
                f"Anyone who can reach {address} can use this model, as there is no API key. Pass "
                f"--api_key, or set {_KEY_VARIABLE}."
            )
        # Other machines may know this one by any name, so by default only a server on loopback
        # checks the host that a request names.
        access = Access(
            api_key, [host, *hosts] if hosts or is_loopback(address) else [ANY], origins
        )
        adapters = [adapter] if isinstance(adapter, str) else adapter or []
        source = _source(run, ckpt_path, model, adapters, name)
        source = replace(source, kernels=kernels or source.kernels)
        loaded = LoadedModel(source, precision=precision, rows=max_batch_size)
        loaded.compile()
        api = Api(loaded, access, max_queue, max_body_bytes)
        _on_first_signal(api.stop)
        _listen(listener)
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        context = min(prompter.context for prompter in api.prompters.values())
        log.info(
            f"Serving {', '.join(api.prompters)} at {url}/v1, for up to {loaded.capacity.rows} "
            f"requests together, of up to {context:,} tokens each."
        )
        api.run(listener)


def _on_first_signal(stop: Callable[[], None]) -> None:
    """After SIGTERM or Ctrl-C has called `stop`, a further Ctrl-C ends the program at once."""

    def handle(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stop()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle)


def _split(values: str | list[str] | None) -> list[str]:
    text = values if isinstance(values, str) else ",".join(values or [])
    return text.replace(",", " ").split()


def _source(
    run: str | None, ckpt_path: str | None, model: str | None, adapters: list[str], name: str | None
) -> ModelSource:
    # A path may itself hold an equals sign, as in logs/rank=8/adapter.
    named = [each for each in adapters if "=" in each and not Path(each).expanduser().exists()]
    if not named and len(adapters) <= 1:
        source = ModelSource.resolve(run, ckpt_path, model, adapters[0] if adapters else None)
        return replace(source, name=name or source.name)
    example = " ".join(
        f"--adapter {each if each in named else f'name{number}={each}'}"
        for number, each in enumerate(adapters, start=1)
    )
    require(named == adapters, f"Several adapters each need a name, as NAME=PATH: {example}")
    require(
        not (run or ckpt_path),
        "--run serves one run alone. To serve a run beside adapters, give --adapter NAME=RUN.",
    )
    paths: dict[str, str] = {}
    for each in adapters:
        own_name, _, path = each.partition("=")
        require(
            own_name and path, f"--adapter {each} lacks a name or a path. Give it as NAME=PATH."
        )
        require(own_name not in paths, f"Two adapters are named {own_name}. Rename one.")
        paths[own_name] = path
    source = ModelSource.with_adapters(model, paths)
    source = replace(source, name=name or source.name)
    require(
        source.name not in paths,
        f"The base and an adapter are both named {source.name}. Give the base another with --name.",
    )
    return source


def _bind(host: str, port: int) -> socket.socket:
    """Bind but do not listen yet, so that clients are refused, not kept waiting, while loading."""
    require(0 <= port < 1 << 16, f"--port is {port}. Give one from 0 to 65535.")
    with _explaining_failure(host, port):
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = addresses[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    return listener


def _listen(listener: socket.socket) -> None:
    """Two servers that are still loading can bind the same port, but only one can listen on it."""
    with _explaining_failure(*listener.getsockname()[:2]):
        listener.listen()


@contextmanager
def _explaining_failure(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port or "
            "--host."
        ) from error

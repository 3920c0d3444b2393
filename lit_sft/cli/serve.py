import ipaddress
import os
import signal
import socket
from contextlib import closing
from importlib.util import find_spec

from lit_sft.console import log
from lit_sft.errors import UserError, require
from lit_sft.inference.loaded import LoadedModel, ModelSource

_KEY_VARIABLE = "LIT_SFT_API_KEY"


def serve(
    run: str | None = None,
    ckpt_path: str | None = None,
    model: str | None = None,
    adapter: str | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    name: str | None = None,
    precision: str | None = None,
    max_batch_size: int | None = None,
    max_queue: int = 256,
    max_body_bytes: int = 1 << 20,
) -> None:
    """Serve a run's model, a base model, an adapter or an export through OpenAI's API.

    Args:
        run: The run's folder. By default the latest.
        ckpt_path: best, last or a file, in place of what the run has last saved.
        model: A base model or an export, in place of a run.
        adapter: A PEFT adapter. By default it is applied to the base model that it names.
        host: The address to listen on. The default accepts only this machine.
        port: The port to listen on. 0 picks a free one.
        api_key: The key that clients must send. By default LIT_SFT_API_KEY, if that is set.
        name: What clients call the model. By default its folder's name, or its hub name.
        precision: 32-true, bf16-mixed or 16-mixed.
        max_batch_size: The most requests to generate together. The default depends on the device.
        max_queue: How many more requests may wait. Further requests get a 503.
        max_body_bytes: The size limit of a request's body.
    """
    require(
        find_spec("fastapi") and find_spec("uvicorn"),
        "serve needs FastAPI and uvicorn. Install the extra: pip install 'lit_sft[serve]'",
    )
    import uvicorn

    from lit_sft.inference.server.app import Api
    from lit_sft.inference.server.worker import Worker

    require(max_batch_size is None or max_batch_size > 0, "--max_batch_size must be 1 or more.")
    require(max_queue >= 0, "--max_queue must be 0 or more.")
    require(max_body_bytes > 0, "--max_body_bytes must be 1 or more.")
    api_key = api_key or os.environ.get(_KEY_VARIABLE)
    require(
        not api_key or (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()),
        "No client could send this API key. Use printable ASCII, with no space at either end.",
    )
    with _bind(host, port) as listener:  # bind first, because loading may take minutes
        address, port = listener.getsockname()[:2]
        if not api_key and not ipaddress.ip_address(address).is_loopback:
            log.warning(
                f"Anyone who can reach {address} can use this model, as there is no API key. Pass "
                f"--api_key, or set {_KEY_VARIABLE}."
            )
        source = ModelSource.resolve(run, ckpt_path, model, adapter)
        loaded = LoadedModel(source, precision=precision, rows=max_batch_size)
        with closing(Worker(loaded)) as worker:
            api = Api(loaded, worker, name or source.name, api_key, max_queue, max_body_bytes)
            server = uvicorn.Server(uvicorn.Config(api.app(), log_level="warning", lifespan="off"))
            # uvicorn finishes the open requests, and then passes the signal on to this handler.
            signal.signal(signal.SIGTERM, server.handle_exit)
            listener.listen()
            url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
            log.info(
                f"Serving the model {api.name} at {url}/v1, for up to {loaded.capacity.rows} "
                f"requests together, of up to {api.prompter.context:,} tokens each."
            )
            server.run([listener])


def _bind(host: str, port: int) -> socket.socket:
    """Bind but do not listen yet, so that clients are refused, not kept waiting, while loading."""
    require(0 <= port < 1 << 16, f"--port is {port}. Give one from 0 to 65535.")
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = addresses[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise UserError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port or "
            "--host."
        ) from error
    return listener

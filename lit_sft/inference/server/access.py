"""Who may use the server.

A browser lets any web page send requests to a server on the user's machine, and names that page in
the Origin header. A page can also point its own domain at 127.0.0.1, which shows in the Host
header. So both headers are checked, unless the server has an API key, which no such page knows.
"""

import ipaddress
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lit_sft.inference.server.protocol import ApiError

ANY = "*"


@dataclass
class Access:
    """Checks a request's headers.

    Attributes:
        hosts: The names, besides this machine's loopback, by which clients may address the server.
        origins: The web pages that may use it, such as http://localhost:3000.
    """

    api_key: str | None = field(default=None, repr=False)
    hosts: Sequence[str] = ()
    origins: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.hosts = list(map(_without_port, self.hosts))
        self.origins = [origin.lower().rstrip("/") for origin in self.origins]

    def check_key(self, headers: Mapping[str, str]) -> None:
        if not self.api_key:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(given.encode(), self.api_key.encode())
        if scheme.lower() != "bearer" or not is_right:
            message = "The API key is wrong or missing. Send it as Authorization: Bearer KEY."
            raise ApiError(401, message, code="invalid_api_key")

    def check_sender(self, headers: Mapping[str, str]) -> None:
        if self.api_key:
            return
        address = headers.get("host", "localhost").lower()  # a browser always sends one
        host = _without_port(address)
        if not (is_loopback(host) or {host, ANY} & {*self.hosts}):
            raise _refusal(f"for the host {host[:200]}", f"--allow_hosts {host[:200]}")
        origin = headers.get("origin", "").lower()
        is_own = is_loopback(host) and origin == f"http://{address}"
        if "origin" in headers and not (is_own or {origin, ANY} & {*self.origins}):
            raise _refusal(f"from the web page {origin[:200]}", f"--allow_origins {origin[:200]}")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _without_port(address: str) -> str:
    address = address.lower()
    if address.startswith("["):  # IPv6
        return address[1:].partition("]")[0]
    return address.partition(":")[0] if address.count(":") == 1 else address


def _refusal(what: str, option: str) -> ApiError:
    message = (
        f"This server has no API key, so it refuses a request {what}. If that is yours, start the "
        f"server with {option}, or with --api_key."
    )
    return ApiError(403, message, code="forbidden")

"""Who may send requests: the checks of `Host`, of a browser's `Origin`, and of the API key."""

import hmac
import ipaddress
import re
from collections.abc import Collection, Mapping
from functools import lru_cache

from nntrainer_cli.errors import InputError
from nntrainer_cli.server import API_KEY_VARIABLE
from nntrainer_cli.server.errors import HttpError

_HOST_HEADER = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d*)?", re.ASCII)
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", re.ASCII)

type Headers = Mapping[bytes, bytes]


class Guard:
    """`address` is the IP address that the server listens on, and `hosts` are further names that clients call it by."""

    def __init__(
        self, address: str, api_key: str | None, hosts: Collection[str] = (), origins: Collection[str] = ()
    ) -> None:
        self._is_loopback = ipaddress.ip_address(address).is_loopback
        if not (self._is_loopback or api_key):
            raise InputError(
                f"--host {address} is reachable from other machines, so it needs an API key; set the environment "
                f"variable {API_KEY_VARIABLE}, or pass --api-key-file FILE"
            )
        if api_key and not re.fullmatch(r"[!-~]+", api_key):
            raise InputError("the API key must be one line of ASCII characters, without spaces")
        self._api_key = api_key.encode() if api_key else None
        self._hosts = {"localhost", *(_parse_host(host) or host.lower() for host in hosts)}
        self._origins = set(map(_parse_origin, origins))
        self._accepts_host = lru_cache(maxsize=8)(self._check_host)

    @property
    def requires_key(self) -> bool:
        return self._api_key is not None

    def _check_host(self, header: bytes) -> bool:
        """DNS rebinding needs a name that the page's author controls, so an IP address is safe."""
        host = _parse_host(header.decode("latin-1"))
        try:
            return host in self._hosts or ipaddress.ip_address(host).is_loopback or not self._is_loopback
        except ValueError:
            return False

    def check_sender(self, headers: Headers) -> bytes | None:
        """Raise HttpError for a request that a web page may have sent. Return its origin, if that is allowed."""
        host = headers.get(b"host", b"")
        if not self._accepts_host(host):
            name = host.decode("latin-1")
            raise HttpError(403, f"the Host {name!r:.100} is not allowed; see the option --allow-host")
        origin = headers.get(b"origin")
        if origin in self._origins:
            return origin
        # A browser sends Origin with every POST, and Sec-Fetch-Site is `none` only if the user opened the address.
        if origin is not None or headers.get(b"sec-fetch-site", b"none") != b"none":
            sender = f"the Origin {origin.decode('latin-1')!r:.100}" if origin else "a web page"
            raise HttpError(403, f"requests from {sender} are not allowed; see the option --allow-origin")
        return None

    def check_key(self, headers: Headers) -> None:
        if self._api_key is None:
            return
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        if not (hmac.compare_digest(key.strip(), self._api_key) and scheme.lower() == b"bearer"):
            problem = "is wrong" if key else "is missing"
            message = f"the API key {problem}; expected the header Authorization: Bearer KEY"
            raise HttpError(401, message, code="invalid_api_key")


def _parse_host(text: str) -> str:
    """Return the name or the address in a `Host` header, without the port. It is empty for a malformed header."""
    match = _HOST_HEADER.fullmatch(text.lower())
    return match[1] or match[2] if match else ""


def _parse_origin(text: str) -> bytes:
    origin = text.lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise InputError(
            f"--allow-origin {text}: expected a scheme and a host, such as http://localhost:3000"
        )
    return origin.encode()

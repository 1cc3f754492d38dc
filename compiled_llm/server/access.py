"""Who is answered: clients with a key or, on a server without keys, all but foreign web pages."""

import hashlib
import hmac
import ipaddress
from collections.abc import Sequence
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from compiled_llm.config.origins import host_of, read_origin
from compiled_llm.server.errors import ApiError
from compiled_llm.server.transport import error_response


class Access(NamedTuple):
    keys: Sequence[str] = ()
    origins: Sequence[str] = ()
    # The server's --host, if that is on loopback. On other addresses it goes by names that it cannot know.
    loopback_host: str | None = None

    def middleware(self) -> list[Middleware]:
        """The outermost comes first. A preflight has no key, so CORS answers it before one is asked for."""
        cors = Middleware(
            CORSMiddleware,
            allow_origins=self.origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After", "X-Request-Id"],
        )
        layers = [cors] if self.origins else []
        if self.keys:
            return [*layers, Middleware(_RequireKey, self.keys)]
        return layers if "*" in self.origins else [Middleware(_RefusePages, self), *layers]


class _RequireKey:
    """Puts the number of the client's key into the scope, as "key_number", and its digest as "tenant".

    Blocks of the cache can outlive a server, and the next may have the same keys in another order.
    """

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        # Digests are compared, so that the time taken gives away not even a key's length.
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] != "/health" and not self._admit(scope):
            message = (
                "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'X-Api-Key: KEY'"
            )
            await error_response(ApiError(401, message), scope)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _admit(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        # Anthropic's clients may send both, and only one of them be meant for us.
        for key in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            digest = hashlib.sha256(key.encode("latin-1").strip()).digest()
            matches = [hmac.compare_digest(digest, each) for each in self._digests]
            if any(matches):
                scope["key_number"], scope["tenant"] = matches.index(True), int.from_bytes(digest)
                return True
        return False


class _RefusePages:
    """Browsers send an Origin with every POST, and with every GET whose reply another site could read.

    That leaves the GETs of a page that has pointed its own name at loopback, where that name is the Host.
    Nothing else is judged by its Host, which many proxies pass on.
    """

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access
        # Docker Desktop gives containers this name for the machine's loopback, and no one can register it.
        self._hosts = {access.loopback_host, "host.docker.internal", *map(host_of, access.origins)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (error_response(ApiError(403, refusal), scope) if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        if (origin := headers.get("origin")) is not None:
            if read_origin(origin) in self._access.origins or is_loopback(host_of(origin)):
                return None
            return (
                f"a server without --api-key does not answer web pages from the Origin {origin!r:.200}; "
                "if it is yours, add it to --allowed-origins"
            )
        if self._access.loopback_host and scope["method"] in ("GET", "HEAD") and scope["path"] != "/health":
            address = f"http://{headers.get('host') or 'localhost'}"
            host = host_of(address)
            if not (host and (host in self._hosts or is_loopback(host) or _as_address(host))):
                return (
                    f"a server on loopback without --api-key refuses the Host of {address!r:.200}; "
                    "if that is your proxy, add it to --allowed-origins, or have it send 'Host: localhost'"
                )
        return None


def is_loopback(host: str) -> bool:
    if address := _as_address(host):
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback
    return host.removesuffix(".").rpartition(".")[2] == "localhost"


def _as_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None

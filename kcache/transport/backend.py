"""What the engine needs from a client library in order to reach the server."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from typing import Literal, NamedTuple

from kcache.transport.messages import Request, Response

Failure = Literal["not_sent", "cut", "timeout", "tls"]
"""Why an attempt got no whole reply: no connection could be made, the connection was lost, one of
the request's timeouts ran out, or a certificate was refused."""


class Route(NamedTuple):
    """All that decides which server is reached. Named as in the stock `Configuration`."""

    host: str
    tls_server_name: str | None = None
    proxy: str | None = None
    ssl_ca_cert: str | None = None
    """The path of the certificate authority's file."""
    other_settings: Hashable = None
    """What else sets connections apart, such as a client certificate. Discovery ignores it."""


class Backend(ABC):
    """Sends bytes with one library's own connections and credentials.

    Only `host` and `send` are required. A backend of a synchronous library simply blocks in its
    coroutines, through `Runtime.call_unlocked`.
    """

    @property
    @abstractmethod
    def host(self) -> str:
        """The server's URL, with no slash at its end."""

    @abstractmethod
    async def send(self, request: Request, credentials: Mapping[str, str]) -> Response:
        """Make one attempt, with these headers added. Raises the library's own errors.

        Returns when the reply's headers have come, whatever its status. The body is left in
        `Response.stream`.
        """

    @property
    def default_headers(self) -> Mapping[str, str]:
        """What the program has its client add to every request. kcache's own get them too."""
        return {}

    @property
    def pool_size(self) -> int | None:
        """How many requests can be in flight at once, if there is a limit."""
        return None

    @property
    def route(self) -> Route:
        """Names the server's file in the discovery cache."""
        return Route(self.host)

    @property
    def identity(self) -> Hashable:
        """Changes when the program turns to another server or user, but not when a token rotates.

        Asked on every cached read, so it must be cheap. A cache answers only while this is what it
        was when the cache listed.
        """
        return self.host

    async def credentials(self) -> Mapping[str, str]:
        """The headers that identify the client now. Asked afresh for each attempt."""
        return {}

    async def renew(self, rejected: Response) -> bool:
        """After a 401: whether there are other credentials to try than the ones that it refused."""
        return False

    def classify(self, error: Exception) -> Failure | None:
        """What an error from `send` or from a stream means; None if it is not the network's."""
        if isinstance(error, TimeoutError):
            return "timeout"
        return "cut" if isinstance(error, OSError) else None

    def timeout_error(self, limit: Literal["total", "connect", "read"], message: str) -> Exception:
        """What the library raises when this part of `_request_timeout` runs out."""
        return TimeoutError(message)

    async def close(self) -> None:  # noqa: B027
        """Let go of every connection."""

"""What carries requests to the server: the program's own connections, or kcache's."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from typing import Literal

from kcache.transport.identity import Endpoint
from kcache.transport.messages import Request, Response

Failure = Literal["not_sent", "cut", "timeout", "tls"]
"""Why an attempt got no whole reply: no connection could be made, the connection was lost, one of
the request's timeouts ran out, or a certificate was refused."""


class Sender(ABC):
    """Makes the attempts of a request. Each call of the program's brings its own."""

    @abstractmethod
    async def send(self, request: Request) -> Response:
        """Make one attempt within the request's timeouts. Raises the HTTP library's own errors.

        The reply has its `body` if the request `wants_body` of that status.
        """

    async def renew(self, rejected: Response) -> bool:
        """After a 401: whether the next attempt would have other credentials of the same user."""
        return False

    def classify(self, error: Exception) -> Failure | None:
        """What an error from `send` or from a stream means; None if it is not the network's."""
        if isinstance(error, TimeoutError):
            return "timeout"
        return "cut" if isinstance(error, OSError) else None


class Backend(Sender):
    """Sends an engine's own lists, watches and discovery requests, as the engine's user."""

    @property
    @abstractmethod
    def endpoint(self) -> Endpoint: ...

    @property
    def host(self) -> str:
        return self.endpoint.host

    @property
    def user(self) -> Hashable:
        """Changes when the engine turns to another server or user, but not when a token rotates.

        A cache answers only while this is what it was when the cache listed.
        """
        return None

    @property
    def default_headers(self) -> Mapping[str, str]:
        return {}

    @property
    def pool_size(self) -> int | None:
        """How many requests can be in flight at once, if there is a limit."""
        return None

    async def close(self) -> None:
        """Let go of every connection."""

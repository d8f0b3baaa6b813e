"""What `install` and the adapters need from each other.

Each adapter has a module `patch`, whose `patch(router)` changes its library's stock classes and
returns a function that undoes it. Both must work on clients that exist already, and with calls in
flight.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable
from typing import Protocol

from kcache.objects.codec import ModelCodec
from kcache.transport.backend import Backend
from kcache.transport.messages import Request, Response
from kcache.util.thread_runtime import ThreadRuntime


class StockBackend(Backend):
    """The connections of the stock client that makes a call. It is never closed.

    `credentials` gives the Authorization header that the stock code computed for this call, and
    runs no refresh hook.
    """

    codec: ModelCodec
    """One object for each library."""
    synchronous: bool = False
    """Whether it blocks, under `Router.threads`. Otherwise it runs on the current event loop."""

    @property
    @abstractmethod
    def server(self) -> tuple[Hashable, ...]:
        """The host, the proxy's URL and the TLS server name, alike in every library."""

    @property
    @abstractmethod
    def connection_key(self) -> Hashable:
        """All that a connection is made from: the host, the proxy, the TLS settings, and the
        content of the CA and of the client certificate. Asked on every call."""

    @property
    @abstractmethod
    def has_certificate(self) -> bool:
        """Whether the connections present a client certificate."""

    @abstractmethod
    def detach(self) -> Backend:
        """A backend for kcache's own requests, with the same route and no credentials.

        It outlives the client and does not keep it alive. It must be cheap until it first sends.
        """


class Router(Protocol):
    """Takes the calls of stock clients to the engine of their server and user."""

    @property
    def threads(self) -> ThreadRuntime:
        """The runtime of synchronous backends. Read it for each call: a fork replaces it."""

    async def handle(self, request: Request, backend: StockBackend) -> Response | None:
        """As `Engine.handle`. With None, the adapter lets the stock code make the call.

        The request has every header that stock would send, except Authorization.
        """

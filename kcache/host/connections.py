"""An engine's own connections on the host, which cost nothing until the first is made."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kcache.host.thread import import_module
from kcache.transport.backend import Failure
from kcache.transport.identity import Identity
from kcache.transport.messages import Request, Response

if TYPE_CHECKING:
    from kcache.host.session import Session


class Connections:
    """A `Session` that is opened at its first request.

    Importing aiohttp takes as long as a hundred requests, and a short script never needs it.
    """

    def __init__(self, *, avoids_hooks: bool) -> None:
        self._avoids_hooks = avoids_hooks
        self._session: Session | None = None

    async def send(self, request: Request, identity: Identity) -> Response:
        if self._session is None:
            module = await import_module("kcache.host.session")
            self._session = self._session or module.Session(avoids_hooks=self._avoids_hooks)
        return await self._session.send(request, identity)

    def classify(self, error: Exception) -> Failure | None:
        return None if self._session is None else self._session.classify(error)

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()

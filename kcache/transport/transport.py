"""Sends requests: current credentials on each attempt, and retries where they are safe."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kcache.objects.paths import parse_path
from kcache.transport.buffers import read_and_rewind
from kcache.transport.connections import Connections
from kcache.transport.credentials import credential_headers, renew_rejected, tls_identity
from kcache.transport.messages import Reply, Request
from kcache.transport.tasks import Tasks


class Transport:
    def __init__(
        self,
        connections: Connections,
        tasks: Tasks,
        default_headers: Mapping[str, str],
        *,
        retries: int = 10,
    ) -> None:
        self.connections = connections
        self.tasks = tasks
        self._default_headers = default_headers
        self._retries = retries

    @property
    def host(self) -> str:
        return str(self.connections.configuration.host)

    async def get(
        self, path: str, *, headers: Mapping[str, str] | None = None, **options: Any
    ) -> Reply:
        """A read on kcache's own behalf. `options` are fields of Request."""
        headers = {**self._default_headers, "Accept": "application/json", **(headers or {})}
        request = Request(
            method="GET", url=self.host + path, target=parse_path(path), headers=headers, **options
        )
        return await self.send(request)

    async def send(self, request: Request) -> Reply:
        """The server's last reply, whatever its status. Raises only if there was none."""
        configuration = self.connections.configuration
        credentials = await credential_headers(configuration) if request.own_credentials else {}
        identity = tls_identity(configuration)
        reply = await self._attempt(request, credentials)
        if (
            reply.status == 401
            and request.own_credentials
            and await renew_rejected(configuration, credentials, identity)
        ):
            reply = await self._attempt(request, await credential_headers(configuration))
        return reply

    async def _attempt(self, request: Request, credentials: Mapping[str, str]) -> Reply:
        response = await self.connections.open(request, {**request.headers, **credentials})
        wanted = request.buffered or response.status >= 400
        return Reply(response, await read_and_rewind(response) if wanted else None)

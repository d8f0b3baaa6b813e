"""What `install` puts between an engine and an adapter's backends."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from kcache.transport.backend import Backend, Failure, Route
from kcache.transport.messages import Request, Response
from kcache.util import clock

Credentials = tuple[tuple[str, str], ...]
"""The headers that identify a client."""

# A hit cannot show that a token has expired, so a superseded one is trusted only this long.
_TRUST_SECONDS = 300.0
_MOST_CREDENTIALS = 4096


class _Wrapper(Backend):
    """Passes on all but what describes the user, which `install` settles before an engine runs."""

    def __init__(self, inner: Backend) -> None:
        self._inner = inner

    @property
    def host(self) -> str:
        return self._inner.host

    @property
    def pool_size(self) -> int | None:
        return self._inner.pool_size

    @property
    def route(self) -> Route:
        return self._inner.route

    def classify(self, error: Exception) -> Failure | None:
        return self._inner.classify(error)

    def timeout_error(self, limit: Literal["total", "connect", "read"], message: str) -> Exception:
        return self._inner.timeout_error(limit, message)


class CallBackend(_Wrapper):
    """The calling client's connections, with a record of how far its call has come."""

    def __init__(self, inner: Backend, credentials: Credentials) -> None:
        super().__init__(inner)
        self._credentials = credentials
        self.sent = False
        self.response: Response | None = None
        """The reply to the latest attempt."""

    async def credentials(self) -> Mapping[str, str]:
        return dict(self._credentials)

    async def send(self, request: Request, credentials: Mapping[str, str]) -> Response:
        self.sent, self.response = True, None
        self.response = await self._inner.send(request, credentials)
        return self.response


class OwnBackend(_Wrapper):
    """Sends an engine's own requests, with the newest credentials known to be its user's.

    It has only what clients have presented, and so never runs their refresh hooks or plugins.
    """

    def __init__(self, detached: Backend, credentials: Credentials) -> None:
        super().__init__(detached)
        self._trusted_until: dict[Credentials, float] = {}
        self.used = False
        """Whether it may hold connections."""
        self.trust(credentials)

    @property
    def default_headers(self) -> Mapping[str, str]:
        return self._inner.default_headers

    @property
    def has_credentials(self) -> bool:
        """False once the server has rejected them all."""
        return bool(self._trusted_until)

    def trusts(self, credentials: Credentials) -> bool:
        until = self._trusted_until.get(credentials)
        # The newest need no time limit, since the engine's own watches put them to the test.
        return until is not None and (credentials == self._newest or clock.now() < until)

    def trust(self, credentials: Credentials) -> None:
        self._trusted_until[credentials] = clock.now() + _TRUST_SECONDS
        if len(self._trusted_until) > _MOST_CREDENTIALS:
            del self._trusted_until[next(iter(self._trusted_until))]
        self._newest = next(reversed(self._trusted_until))

    def distrust(self, credentials: Credentials) -> None:
        self._trusted_until.pop(credentials, None)
        # With none left it keeps the last: an anonymous request would be refused for good.
        self._newest = next(reversed(self._trusted_until), self._newest)

    async def credentials(self) -> Mapping[str, str]:
        return dict(self._newest)

    async def send(self, request: Request, credentials: Mapping[str, str]) -> Response:
        self.used = True
        response = await self._inner.send(request, credentials)
        if response.status == 401:
            self.distrust(tuple(credentials.items()))
        return response

    async def renew(self, rejected: Response) -> bool:
        return self.has_credentials

    async def close(self) -> None:
        await self._inner.close()

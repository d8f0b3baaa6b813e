"""A proxy that gives a real apiserver the fake's interface, request log and faults."""

from __future__ import annotations

import asyncio
import contextlib
import ssl
import time
from collections.abc import Callable
from typing import NoReturn

import aiohttp
from kubernetes_asyncio.client import Configuration
from yarl import URL

from kcache import UnknownResourceError
from kcache.host.aiohttp_private import Sockets
from kcache.testing.access import ADMIN
from kcache.testing.apiserver.authorization import ANONYMOUS
from kcache.testing.apiserver.messages import JSON, Document, Reply, Request, Stream, decode
from kcache.testing.apiserver.resources import DEFINITIONS, Resource, defined_by
from kcache.testing.apiserver.server import ApiServer
from kcache.testing.apiserver.settings import Settings
from kcache.testing.backend import Backend
from kcache.testing.control_plane import ControlPlane
from kcache.testing.errors import ControlPlaneError
from kcache.testing.http_server import Disconnect
from kcache.testing.loop_thread import LoopThread
from kcache.testing.programs import find_programs
from kcache.testing.server import FakeApiServer
from kcache.testing.simulation.manager import Simulation
from kcache.util import clock

_REQUEST_HEADERS = ("Accept", "Content-Type", "User-Agent", "If-None-Match")
_HOP_HEADERS = ("host", "content-length", "transfer-encoding", "connection", "accept-encoding")
_REPLY_HEADERS = ("content-type", "etag", "retry-after", "warning")
_DEFINITION_TIMEOUT = 60


def control_plane_for_proxy() -> ControlPlane:
    """A control plane that runs the same controllers as a new fake does."""
    has_controllers = (find_programs(None) / "kube-controller-manager").exists()
    return ControlPlane(
        # With an etcd before 3.5.13, the watch cache fails watches that give no version.
        apiserver_flags=["--watch-cache=false"],
        controllers=["namespace", "pvc-protection", "pv-protection"] if has_controllers else [],
    )


class ProxyServer(FakeApiServer):
    """What `fake_apiserver` is under `--kcache-real`.

    `unsupported` is called when a test uses something that only the fake can do.
    """

    def __init__(self, plane: ControlPlane, unsupported: Callable[[str], NoReturn]) -> None:
        self._plane = plane
        self._unsupported = unsupported
        super().__init__()

    def _make_backend(self) -> Backend:
        return _RealBackend(self._settings, self._loop, self._plane, self._unsupported)


class ForwardingBackend(Backend):
    """Passes each request on to another server, which alone judges its credentials."""

    def __init__(
        self,
        settings: Settings,
        loop: LoopThread,
        upstream: Configuration,
        unsupported: Callable[[str], NoReturn],
    ) -> None:
        super().__init__(settings, loop)
        self.upstream = upstream
        self._unsupported = unsupported

    def fake(self) -> ApiServer:
        self._unsupported(
            "a real apiserver's storage, bookmarks and discovery cannot be controlled"
        )

    def simulation(self) -> Simulation:
        self._unsupported("a real control plane has no simulated controllers")

    async def open(self) -> None:
        authority = self.upstream.ssl_ca_cert
        trust = ssl.create_default_context(cafile=authority) if authority else True
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=trust, limit=0),
            timeout=aiohttp.ClientTimeout(),
            # The apiserver takes a body with no type for JSON, and the official client sends such.
            skip_auto_headers=["Content-Type"],
        )
        self._sockets = Sockets()
        self._sockets.follow(self._session.connector)

    async def close(self) -> None:
        await self._session.close()
        self._sockets.abort()
        await asyncio.sleep(0)  # Aborted sockets close on the loop's next turn.

    def authenticate(self, request: Request) -> None:
        pass

    def headers_for(self, request: Request) -> list[tuple[str, str]]:
        return [each for each in request.headers.items() if each[0].lower() not in _HOP_HEADERS]

    async def serve(self, request: Request) -> Reply | Stream:
        url = URL(f"{self.upstream.host}{request.path}", encoded=True).with_query(request.query)
        try:
            response = await self._session.request(
                request.method, url, data=request.body or None, headers=self.headers_for(request)
            )
            if request.verb == "watch" and response.status == 200:
                stream = Stream(request)
                task = asyncio.create_task(_forward(response, stream))
                # Not in the task, which may be cancelled before it has begun.
                task.add_done_callback(lambda _: response.close())
                stream.on_close = task.cancel
                return stream
            async with response:
                headers = response.headers.items()
                kept = [each for each in headers if each[0].lower() in _REPLY_HEADERS]
                return Reply(response.status, await response.read(), headers=kept)
        except aiohttp.ClientError:
            raise Disconnect from None

    def seed(self, documents: list[Document]) -> bool:
        return False

    def await_definition(self, definition: Document) -> None:
        deadline = clock.now() + _DEFINITION_TIMEOUT
        for resource in defined_by(definition):
            while self.send("GET", resource.path(), {"limit": "1"}, JSON, b"").status != 200:
                if clock.now() > deadline:
                    raise ControlPlaneError(
                        f"{resource} is not served after {_DEFINITION_TIMEOUT} s"
                    )
                time.sleep(0.02)

    def restart(self) -> None:
        self._unsupported("the server behind this proxy cannot be restarted")


class _RealBackend(ForwardingBackend):
    """Forwards to a control plane, impersonating the user that the fake takes a request for."""

    def __init__(
        self,
        settings: Settings,
        loop: LoopThread,
        plane: ControlPlane,
        unsupported: Callable[[str], NoReturn],
    ) -> None:
        super().__init__(settings, loop, plane.configuration_for(ADMIN), unsupported)
        self._plane = plane

    def authenticate(self, request: Request) -> None:
        # Any other token, such as a service account's, is for the real server to judge.
        if request.token is None or request.token in self.tokens:
            self._access.authenticate(request)

    def headers_for(self, request: Request) -> list[tuple[str, str]]:
        headers = {
            name: request.headers[name] for name in _REQUEST_HEADERS if name in request.headers
        }
        if not request.user:
            headers["Authorization"] = request.headers["Authorization"]
        else:
            headers["Authorization"] = self.upstream.api_key["BearerToken"]
            if request.user not in (ADMIN, ANONYMOUS):
                headers["Impersonate-User"] = request.user
        return list(headers.items())

    def resolve(self, name: str | type) -> Resource:
        with contextlib.suppress(UnknownResourceError):
            return super().resolve(name)
        self._learn_definitions()
        return super().resolve(name)

    def resource_of(self, document: Document) -> Resource:
        with contextlib.suppress(UnknownResourceError):
            return super().resource_of(document)
        self._learn_definitions()
        return super().resource_of(document)

    def restart(self) -> None:
        self._plane.restart_apiserver()

    def _learn_definitions(self) -> None:
        for each in decode(self.send("GET", DEFINITIONS.path(), {}, JSON, b"").body)["items"]:
            self._catalog.define(each["metadata"]["name"], defined_by(each))


async def _forward(response: aiohttp.ClientResponse, stream: Stream) -> None:
    pending = b""
    try:
        async for chunk in response.content.iter_any():
            *lines, pending = (pending + chunk).split(b"\n")
            for line in lines:
                stream.push(line + b"\n")
    except aiohttp.ClientError:
        stream.cut = True
    finally:
        stream.end()

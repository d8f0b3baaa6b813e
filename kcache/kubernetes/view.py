"""A synchronous client with the interface of `kcache.ApiClient`, for code on the host's loop.

That lets the controller and the drainer be written once.
"""

from __future__ import annotations

import dataclasses
import json
from typing import Any
from urllib.parse import quote

import msgspec
from kubernetes import client as official

import kcache
from kcache.clients import repairs
from kcache.clients.kubernetes import ApiClient
from kcache.engine.engine import Engine
from kcache.engine.options import bypassing
from kcache.objects.paths import parse_path
from kcache.objects.plain import to_plain
from kcache.transport.backend import Failure, Sender
from kcache.transport.messages import Request, Response
from kcache.transport.timeouts import Timeouts


def view_of(api: ApiClient) -> View:
    if not isinstance(api, ApiClient):
        kind = f"{type(api).__module__}.{type(api).__name__}"
        raise TypeError(f"this needs a kcache.kubernetes.ApiClient, not a {kind}")

    def of(engine: Engine) -> View:
        # One for each engine, since drainers and applies share what they know by client.
        view: View | None = vars(api).get("_view")
        if view is None or view._engine is not engine:
            view = vars(api)["_view"] = View(api, engine)
        return view

    return api._owner.call(of)


class View(kcache.ApiClient):
    """Has the synchronous client's caches, throttle, budgets, credentials and models.

    Its requests go out on kcache's own connections, as lists and watches do. Unlike the client's
    own, those can be cancelled.
    """

    _library = official
    client_side_validation = True

    def __init__(self, api: ApiClient, engine: Engine) -> None:
        # The base's constructor would make another engine, and a session.
        self.official = api
        self.configuration = api.configuration
        self._engine, self.discovery = engine, engine.discovery

    async def call_api(
        self,
        resource_path: str,
        method: str,
        path_params: Any = None,
        query_params: Any = None,
        header_params: Any = None,
        body: Any = None,
        *arguments: Any,
        **options: Any,
    ) -> Any:
        """Gives the reply's JSON or, without `_preload_content`, the reply."""
        self._engine.tasks.check_usable()
        backend = self._engine.transport.backend
        parts = {name: quote(str(value), safe="") for name, value in (path_params or {}).items()}
        path = resource_path.format_map(parts)
        request = Request(
            method=method,
            url=backend.host + path,
            target=parse_path(path),
            query=list(query_params or ()),
            headers={**backend.default_headers, **(header_params or {})},
            timeouts=Timeouts.parse(options.get("_request_timeout")),
        )
        request.buffered = not request.is_stream
        # A cache serves a watch through a socket, which only an HTTP library can read.
        request.uncached = "bypassed" if bypassing.get() or request.is_stream else None
        content = None
        if body is not None:
            request.headers.setdefault("Content-Type", "application/json")
            content = repairs.read_body(request, json.dumps(to_plain(body)).encode())
        response = await self._engine.handle(request, _OwnSender(backend, content))
        if not options.get("_preload_content", True):
            return _Reply(response)
        if not response.ok:
            # It is the ApiException of both libraries, so kcache and the program can each catch it.
            raise response.refusal(str(request))
        return msgspec.json.decode(response.body or b"")


@dataclasses.dataclass
class _OwnSender(Sender):
    """Sends a request as the engine's own, with the body as it was encoded."""

    backend: Sender
    content: str | bytes | None

    async def send(self, request: Request) -> Response:
        content = self.content.encode() if isinstance(self.content, str) else self.content
        return await self.backend.send(dataclasses.replace(request, body=content))

    async def renew(self, rejected: Response) -> bool:
        return await self.backend.renew(rejected)

    def classify(self, error: Exception) -> Failure | None:
        return self.backend.classify(error)


class _Reply:
    """What the drainer uses of an aiohttp response."""

    def __init__(self, response: Response) -> None:
        self._response = response
        self.status, self.headers, self.content = response.status, response.headers, self

    async def read(self) -> bytes:
        return self._response.body or b""

    async def readany(self) -> bytes:
        stream, listener = self._response.stream, self._response.on_chunk
        chunk = await stream.read() if stream else b""
        if chunk and listener is not None:
            listener(chunk)
        return chunk

    def close(self) -> None:
        if self._response.stream is not None:
            self._response.stream.close()

    release = close

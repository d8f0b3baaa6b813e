"""Keeps discovery and OpenAPI documents, which tools fetch anew in each process.

A tool's own cache on disk goes by the server's address, and the proxy has a new one in each run.
So the proxy keeps the documents, which can have megabytes, on disk in the tool's place.
"""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from cachetools import LRUCache
from multidict import CIMultiDict

from kcache.discovery.disk import Reply, Saved
from kcache.discovery.dynamic import discovery_path
from kcache.engine.engine import Engine
from kcache.objects.resources import DEFINING_GROUPS
from kcache.transport.backend import Backend
from kcache.transport.identity import is_harmless
from kcache.transport.messages import Request, Response
from kcache.transport.traffic import wire_size
from kcache.util import clock

# Schemas serve only to check manifests. Discovery is revalidated each time, to show new kinds.
_OPENAPI_SECONDS = 30.0
_MOST_BYTES = 64 * 1024 * 1024
# A tool with a copy of its own sends these. The whole document is a right answer to them too.
_CONDITIONS = ("if-none-match", "if-modified-since")
# Other headers are about one exchange, and a gateway's may hold a credential.
_SAVED = ("Cache-Control", "Content-Type", "ETag", "Vary")


class _Kept(NamedTuple):
    response: Response
    checked: float


class Documents:
    """Stands before the engine, and passes on every request that is not for such a document."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._kept: LRUCache[object, _Kept] = LRUCache(_MOST_BYTES, _size)
        self._defined_at = -math.inf
        """When a CRD or an APIService was last written. The documents follow a little later."""

    async def answer(self, request: Request, backend: Backend) -> Response:
        path = request.url.removeprefix(backend.host)
        is_schema = path.startswith("/openapi/")
        headers = {name.lower() for name in request.headers}.difference(_CONDITIONS)
        is_plain = request.method == "GET" and all(map(is_harmless, headers))
        if request.target is None and not self._engine.may_answer:
            request.uncached = "bypassed"
        # The older form of discovery has no ETag, so the engine makes it from the newer one.
        is_root = path in ("/api", "/apis") and discovery_path(request, backend.host) is None
        if request.uncached or not (is_plain and (is_schema or is_root)):
            try:
                return await self._engine.handle_or_send(request, backend)
            finally:
                if request.target and request.target.group in DEFINING_GROUPS and request.may_store:
                    self._defined_at = clock.now()
        key = backend.user, path, str(request.query), request.header("Accept")
        kept, now = self._kept.get(key), clock.now()
        file = self._engine.file_for(f"{path} {request.header('Accept')}")
        if kept is None:
            kept = _restored((await file.load()).reply, request)
        # The server says this of a URL that holds the hash of its content.
        if kept is not None and "immutable" in kept.response.headers.get("Cache-Control", ""):
            self._kept[key] = kept
            return self._reuse(request, kept.response, requests=1)
        is_settled = kept is not None and kept.checked > self._defined_at + _OPENAPI_SECONDS
        if kept is not None and is_schema and is_settled and now < kept.checked + _OPENAPI_SECONDS:
            return self._reuse(request, kept.response, requests=1)
        if kept is not None and "ETag" not in kept.response.headers:
            kept = None  # As for the index of schemas, which can only be fetched again.
        assert request.verbatim is not None
        if kept is not None:
            request.verbatim.headers["If-None-Match"] = kept.response.headers["ETag"]
        request = dataclasses.replace(request, buffered=True, may_hold=None, uncached="bypassed")
        response = await self._engine.handle(request, backend)
        if kept is not None and response.status == 304:
            response = self._reuse(request, kept.response, requests=0)
        new = _Kept(response, now)
        if response.status == 200 and _size(new) < _MOST_BYTES:
            self._kept[key] = new
            is_changed = kept is None or response is not kept.response
            if is_changed and "ETag" in response.headers:
                await file.save(_to_save(request, response))
        return response

    def _reuse(self, request: Request, response: Response, *, requests: int) -> Response:
        size = wire_size(response.body, accepts_gzip=request.accepts_gzip)
        self._engine.transport.tally.save(None, requests, size)
        return response


def _to_save(request: Request, response: Response) -> Saved:
    headers = [(name, response.headers[name]) for name in _SAVED if name in response.headers]
    return Saved(reply=Reply(str(request.query), headers, response.body or b""))


def _restored(reply: Reply | None, request: Request) -> _Kept | None:
    if reply is None or reply.query != str(request.query):
        return None
    return _Kept(Response(200, CIMultiDict(reply.headers), body=reply.body), -math.inf)


def _size(kept: _Kept) -> int:
    return len(kept.response.body or b"") + 1024

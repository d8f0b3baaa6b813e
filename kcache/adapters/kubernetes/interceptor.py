"""Turns what the stock client asks of its urllib3 pool into a `Request`, and the answer back.

Nothing narrower is common to all versions. Above it, the stock code still encodes the body and
raises its own errors, so these stay exactly as the program knows them.
"""

from __future__ import annotations

import contextlib
import json
from abc import ABC, abstractmethod
from typing import Any
from urllib.parse import parse_qsl

from urllib3 import Retry, exceptions

from kcache.adapters import wire
from kcache.adapters.kubernetes.backend import Native
from kcache.adapters.kubernetes.responses import Deferred, Log, ServedWatch, in_memory
from kcache.objects.paths import parse_path
from kcache.transport.messages import Request, Response
from kcache.transport.timeouts import Timeouts
from kcache.util.thread_runtime import ThreadRuntime

_NO_TIMEOUTS = Timeouts()
# For these methods, urllib3 takes `fields` for the query and not for a form.
_FIELDS_ARE_QUERY = ("GET", "HEAD")


class Interceptor(ABC):
    """Stands in for a client's `PoolManager` during one call."""

    preloads = False
    """The stock code will read the whole body."""
    defers = False
    """Only stock code will see the body before it is decoded. See `Deferred`."""
    repairs_logs = False
    """Whether a log is returned as it was written. Unchanged programs may undo stock's parsing."""

    def __init__(self, api: Any, runtime: ThreadRuntime) -> None:
        self._api = api
        self._runtime = runtime
        self._manager = api.rest_client.pool_manager

    @abstractmethod
    def handle(self, request: Request) -> Response | None:
        """The engine's answer, or None to make the call as the stock client does."""

    def request(self, method: str, url: str, **options: Any) -> Any:
        request = self._translate(method, url, **options)
        is_preloaded = request.buffered  # The engine may choose to read other bodies too.
        try:
            response = self.handle(request)
        except exceptions.TimeoutError as error:
            if method not in Retry.DEFAULT_ALLOWED_METHODS:
                raise
            # As urllib3 reports the timeout of a request that it may repeat.
            raise exceptions.MaxRetryError(self._manager, url, error) from error
        if response is None:
            return self._manager.request(method, url, **options)
        if self.repairs_logs and is_preloaded and response.ok and wire.is_log(request):
            text = wire.log_text(response.body or b"")
            return in_memory(response.status, response.headers, text.encode(), kind=Log)
        if response.native is not None:
            return response.native.response
        if response.stream is not None and response.body is None:
            return ServedWatch(response, response.stream, self._runtime)
        if self.defers and is_preloaded and response.status == 200:
            return Deferred(response)
        return in_memory(response.status, response.headers, response.body or b"")

    def _translate(
        self,
        method: str,
        url: str,
        *,
        headers: dict[str, str],
        preload_content: bool,
        timeout: Any,
        body: Any = None,
        **options: Any,
    ) -> Request:
        url, _, in_url = url.partition("?")
        query: list[tuple[str, Any]] = parse_qsl(in_url, keep_blank_values=True) if in_url else []
        if method in _FIELDS_ARE_QUERY and (fields := options.pop("fields", None)):
            query += fields.items() if isinstance(fields, dict) else fields
        host = self._api.configuration.host.rstrip("/")
        request = Request(
            method=method,
            url=url,
            target=parse_path(url[len(host) :]) if url.startswith(f"{host}/") else None,
            query=query,
            headers=dict(headers),
            body=None if body is None else _document(body),
            native=Native(self._manager, options),
            buffered=preload_content or self.preloads,
        )
        request.timeouts = _timeouts(timeout, request)
        wire.repair(request)
        if request.native.has_own_retries:
            request.retries = 0
        return request


def _document(body: str | bytes) -> Any:
    """The stock code has made text of JSON, which the engine needs to look into."""
    if isinstance(body, bytes):
        return body
    with contextlib.suppress(ValueError):
        document = json.loads(body)
        # Text that the program wrote itself is sent as it is.
        if document is not None and json.dumps(document) == body:
            return document
    return body.encode()


def _timeouts(timeout: Any, request: Request) -> Timeouts:
    if timeout is None:
        return _NO_TIMEOUTS
    if timeout.total is None:
        return Timeouts.parse((timeout.connect_timeout, timeout.read_timeout))
    # In urllib3 a total does not end a stream that keeps delivering.
    return Timeouts.parse((timeout.total,) * 2 if request.is_stream else timeout.total)

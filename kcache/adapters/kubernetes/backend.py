"""Sends requests with urllib3: the program's on its own pool, and kcache's on a twin of it."""

from __future__ import annotations

import functools
import json
import ssl
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple
from urllib.parse import urlencode

import urllib3
from urllib3 import PoolManager, Retry, exceptions

from kcache.adapters.kubernetes.bodies import Body, socket_timeout
from kcache.adapters.kubernetes.pools import Interrupter, awaiting_reply, renew_after_fork
from kcache.transport.backend import Backend, Failure
from kcache.transport.messages import Request, Response
from kcache.util.thread_runtime import ThreadRuntime

# kcache decides what is safe to send again. urllib3 still follows redirects, and still wraps its
# errors in MaxRetryError, which is what programs catch.
_ONE_ATTEMPT = Retry(
    total=None, connect=0, read=0, other=0, redirect=3, respect_retry_after_header=False
)


class Native(NamedTuple):
    """The `Request.native` of a program's call."""

    manager: PoolManager
    options: Mapping[str, Any]
    """Further arguments of `PoolManager.request`, such as form fields."""

    @property
    def has_own_retries(self) -> bool:
        """Whether the program has told urllib3 how to retry."""
        return "retries" in self.options or "retries" in self.manager.connection_pool_kw


class PoolBackend(Backend):
    """What the backends of this library share. A subclass says whose settings they use."""

    def __init__(self, runtime: ThreadRuntime) -> None:
        self._runtime = runtime

    @abstractmethod
    def own_pool(self) -> PoolManager:
        """The pool for kcache's own requests."""

    async def send(self, request: Request, credentials: Mapping[str, str]) -> Response:
        native: Native | None = request.native
        manager = self.own_pool() if native is None else native.manager
        renew_after_fork(manager)
        options = {} if native is None else dict(native.options)
        if native is None or not native.has_own_retries:
            options["retries"] = _ONE_ATTEMPT
        headers = {**request.headers, **credentials}
        if native is None:
            headers.setdefault("Accept-Encoding", "gzip")  # A list of pods shrinks tenfold.
        if request.body is not None:
            is_json = not isinstance(request.body, bytes)
            options["body"] = json.dumps(request.body) if is_json else request.body
            if native is None and "content-type" not in map(str.lower, headers):
                headers["Content-Type"] = "application/json"
        total, connect, read = request.timeouts
        left = self._runtime.time_left()
        timeout = urllib3.Timeout(
            connect=socket_timeout(connect, left), read=socket_timeout(read, left)
        )
        url = f"{request.url}?{urlencode(request.query)}" if request.query else request.url
        exchange = functools.partial(
            manager.request,
            request.method,
            url,
            headers=headers,
            timeout=timeout,
            preload_content=False,
            enforce_content_length=True,  # Not the default before urllib3 2.
            **options,
        )
        interrupter = Interrupter()
        token = awaiting_reply.set(interrupter)
        try:
            response = self._runtime.call_unlocked(exchange, interrupter)
        finally:
            awaiting_reply.reset(token)
        # For a body that the program reads itself, urllib3's total limits each silence.
        silence = read or (None if request.buffered else total)
        body = Body(response, self._runtime, silence, credentials)
        return Response(response.status, response.headers, stream=body, native=body)

    def classify(self, error: Exception) -> Failure | None:
        cause: object = error.reason if isinstance(error, exceptions.MaxRetryError) else error
        if isinstance(cause, exceptions.SSLError):
            # urllib3 also reports a connection that is lost in the middle of TLS this way.
            lost = isinstance(cause.args[0], ssl.SSLEOFError | ssl.SSLSyscallError)
            return "cut" if lost else "tls"
        if isinstance(cause, exceptions.NewConnectionError | exceptions.ProxyError):
            return "not_sent"
        if isinstance(cause, exceptions.TimeoutError):
            return "timeout"
        if isinstance(cause, exceptions.ProtocolError):
            return "cut"
        return super().classify(error)

    def timeout_error(self, limit: Literal["total", "connect", "read"], message: str) -> Exception:
        if limit == "connect":
            return exceptions.ConnectTimeoutError(message)
        return exceptions.ReadTimeoutError(self.host, self.host, message)  # type: ignore[arg-type]

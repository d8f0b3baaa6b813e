"""Requests, replies and streams, independent of any HTTP library."""

from __future__ import annotations

import asyncio
import re
import time
from collections import deque
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from kcache.objects.paths import Target, parse_path
from kcache.util import clock

Document = dict[str, Any]

JSON = "application/json"
TEXT = "text/plain; charset=utf-8"
READ_VERBS = ("get", "list", "watch")
WRITE_VERBS = ("create", "update", "patch", "delete", "deletecollection")
_DISCOVERY = re.compile(r"/(version|openapi/.*|api(/[^/]+)?|apis(/[^/]+){0,2})/?")
_NAME_SELECTOR = re.compile(r"(?:^|,)metadata\.name==?([^,]+)")


def encode(value: Any) -> bytes:
    """JSON with sorted keys, so that equal documents are equal bytes."""
    return msgspec.json.encode(value, order="sorted")


def decode(data: bytes) -> Any:
    return msgspec.json.decode(data)


def without(document: Document, keys: Container[str]) -> Document:
    return {key: value for key, value in document.items() if key not in keys}


def clone(value: Any) -> Any:
    return decode(msgspec.json.encode(value))


def timestamp(offset: float = 0) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + offset))


@dataclass(eq=False, repr=False)
class Request:
    """A request that reached the server."""

    method: str
    path: str
    query: Mapping[str, str] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes = b""
    user: str = ""
    """Who it was served as; empty if its token was rejected."""
    status: int | None = None
    """The reply's status; None until there is one."""
    open: bool = True
    """Whether it is still being served."""
    time: float = field(default_factory=lambda: clock.now())
    """When it arrived, on the scale of `time.monotonic()`."""

    def __post_init__(self) -> None:
        self._target = parse_path(self.path)
        target = self._target or Target("", "", "")
        self.group = target.group
        self.namespace = target.namespace
        self.name = target.name
        self.resource = target.plural + (f"/{target.subresource}" if target.subresource else "")
        """As RBAC names it: `pods` or `pods/eviction`. Empty for discovery."""
        self.verb = self._find_verb()
        """As RBAC names it, or `discovery`, or `other`."""

    @property
    def token(self) -> str | None:
        """Its bearer token, if it has one."""
        scheme, _, token = self.headers.get("Authorization", "").partition(" ")
        return token.strip() if scheme.lower() == "bearer" else None

    def json(self) -> Any:
        """Its body, parsed."""
        return decode(self.body)

    def __repr__(self) -> str:
        query = "&".join(f"{key}={value}" for key, value in self.query.items())
        return f"<{self.method} {self.path}{'?' if query else ''}{query} {self.status or '...'}>"

    def _find_verb(self) -> str:
        if self._target is None:
            return "discovery" if _DISCOVERY.fullmatch(self.path) else "other"
        if self.method == "GET":
            return "get" if self.name else "watch" if flag(self, "watch") else "list"
        if self.method == "DELETE":
            return "delete" if self.name else "deletecollection"
        return {"POST": "create", "PUT": "update", "PATCH": "patch"}.get(self.method, "other")


def flag(request: Request, name: str) -> bool:
    """A boolean parameter: as in Go's apiserver, all but `0` and `false` is true."""
    return request.query.get(name, "0").lower() not in ("0", "false")


def selected_name(request: Request) -> str | None:
    """The one object that a request is about, be it named by the path or by a field selector."""
    found = _NAME_SELECTOR.search(request.query.get("fieldSelector", ""))
    return request.name or (found[1] if found else None)


@dataclass
class Reply:
    """A complete HTTP response."""

    status: int
    body: bytes = b""
    content_type: str = JSON
    headers: list[tuple[str, str]] = field(default_factory=list)


class Stream:
    """A queue of the lines of a watch or log: the apiserver pushes, and the HTTP server sends."""

    def __init__(self, request: Request, content_type: str = JSON) -> None:
        self.request = request
        self.content_type = content_type
        self.lines: deque[tuple[float, bytes]] = deque()
        """Each with the time at which it was made."""
        self.ended = False
        self.cut = False
        self.cut_in_next_event = False
        self.changed = asyncio.Event()
        self.on_close: Callable[[], object] = lambda: None

    def push(self, line: bytes) -> None:
        if not self.ended:
            self.lines.append((clock.now(), line))
            self.changed.set()

    def end(self, error: Document | None = None) -> None:
        if error is not None:
            self.push(b'{"type":"ERROR","object":%b}\n' % encode(error))
        self.ended = True
        self.changed.set()

"""Requests and responses, in the form that all layers share and no client library has."""

from __future__ import annotations

import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

from multidict import CIMultiDict

from kcache.errors import ApiError
from kcache.objects.documents import dig, status_of
from kcache.objects.paths import Target
from kcache.transport.timeouts import Timeouts
from kcache.transport.traffic import Meter

Uncached = Literal["bypassed", "paused", "credentials", "hooks", "descriptors", "refused"]

# The most of a reply's text that an error message quotes.
_QUOTED_CHARACTERS = 500
_RELAYED = ("proxy", "exec", "attach", "portforward")
# These take a POST, answer a question and store nothing.
_REVIEW_GROUPS = ("authentication.k8s.io", "authorization.k8s.io")

write_guard: ContextVar[Callable[[], None]] = ContextVar("kcache.guard", default=lambda: None)
"""Called before each attempt at a write. By raising, it stops work that cannot be cancelled."""


class Verbatim(NamedTuple):
    """A request as it came to the proxy, to be passed on byte for byte."""

    query: str
    headers: CIMultiDict[str]
    body: bytes


@dataclass(slots=True, kw_only=True, repr=False)  # No repr: headers and body hold secrets.
class Request:
    """One call to the API, from the program or from kcache itself."""

    method: str
    url: str
    """Without the query."""
    target: Target | None = None
    """What the path refers to; None for another host, and for paths that name no resource."""
    query: list[tuple[str, Any]] = field(default_factory=list)
    headers: dict[str, str] = field(default_factory=dict)
    """Without Authorization, which stays with the sender."""
    body: Any = None
    """JSON as dicts and lists, or else bytes."""
    body_size: int = 0
    timeouts: Timeouts = Timeouts()  # noqa: RUF009 (immutable)
    uncached: Uncached | None = None
    """Why the caller's side has ruled out an answer from a cache."""
    user: Hashable = None
    """The engine's user when it took the request. A cache of any other must not answer."""
    streaming: bool = False
    """It lasts long, as a watch does, so it must not hold a connection that other requests need."""
    buffered: bool = True
    """Whether the sender reads the whole body, whatever the reply's status."""
    max_bytes: int | None = None
    """A buffered body that is longer raises ResponseTooLargeError."""
    may_hold: Callable[[int], bool] | None = None
    """From a caller that can pass a reply on as it comes: whether it has room for so many bytes.

    A reply that it has no room for comes from the server, as a `stream`.
    """
    meter: Meter | None = None
    """Who pays for one of kcache's own requests."""
    accepts_gzip: bool = False
    """Whether the program's HTTP library asks for large replies to be compressed."""
    wants_socket: bool = False
    """Whether a watch that a cache serves is to come as a `connection`, and not as a `stream`."""
    verbatim: Verbatim | None = None
    """If set, a backend sends this in place of `query`, `headers` and `body`."""
    throttled: bool = True
    """If not, it waits for no other request: neither for a slot, nor to share a reply."""
    retries: int | None = None
    """Fewer retries than the client's, for callers with a backoff of their own."""
    guard: Callable[[], None] = field(default_factory=write_guard.get)
    """That of the context which made it, since the engine may run in another."""

    @property
    def is_watch(self) -> bool:
        return self._is_set("watch") or (self.target is not None and self.target.plural == "watch")

    @property
    def is_stream(self) -> bool:
        """Whether it is a watch or a followed log."""
        return self.is_watch or self._is_set("follow")

    @property
    def is_read(self) -> bool:
        return self.method in ("GET", "HEAD", "OPTIONS")

    @property
    def is_lease(self) -> bool:
        return self.target is not None and self.target.group == "coordination.k8s.io"

    @property
    def is_relayed(self) -> bool:
        """Whether the apiserver only passes it on, so that the reply is someone else's."""
        subresource = self.target and self.target.subresource
        return bool(subresource and subresource.partition("/")[0] in _RELAYED)

    @property
    def is_dry_run(self) -> bool:
        if self.is_read or self.is_relayed:
            return False
        # The server takes a delete's options from its body if it has one, and else from the query.
        if self.method == "DELETE" and self.body is not None:
            return bool(dig(self.body, "dryRun"))
        in_query = any(name == "dryRun" and value for name, value in self.query)
        evicting = self.target is not None and self.target.subresource == "eviction"
        return in_query or (evicting and bool(dig(self.body, "deleteOptions", "dryRun")))

    @property
    def may_store(self) -> bool:
        """Whether it can change what etcd holds."""
        target = self.target
        if target and (target.group in _REVIEW_GROUPS or target.subresource == "token"):
            return False
        return not (self.is_read or self.is_relayed or self.is_dry_run)

    @property
    def may_create(self) -> bool:
        """Whether it is a create, or a server-side apply, which creates what does not exist."""
        if self.target is None or self.target.subresource:
            return False
        if self.method == "PATCH":
            return "apply-patch" in (self.header("Content-Type") or "")
        return self.method == "POST" and self.target.name is None

    def wants_body(self, status: int) -> bool:
        """Whether the sender must read a reply's body. That of a refusal says whether to retry."""
        return self.buffered or (status >= 400 and not self.is_relayed)

    def header(self, name: str) -> str | None:
        """A header's value, in whatever case the program has spelt its name."""
        return next((v for k, v in self.headers.items() if k.lower() == name.lower()), None)

    def _is_set(self, flag: str) -> bool:
        return any(
            name == flag and str(value).lower() not in ("false", "0") for name, value in self.query
        )

    def __str__(self) -> str:
        """For messages. The query and the host are left out, as they may hold secrets."""
        return f"{self.method} {urlsplit(self.url).path}"


class Stream(ABC):
    """The body of a response, as it arrives."""

    @abstractmethod
    async def read(self) -> bytes:
        """The next bytes, decompressed, as soon as there are any. Empty at a clean end."""

    @abstractmethod
    def close(self) -> None:
        """Let go at once, without waiting for the server. Safe to call again."""


@dataclass(slots=True, eq=False, repr=False)
class Response:
    """The server's reply, or a cache's in its place."""

    status: int
    headers: Mapping[str, str]
    """Looked up without regard to case."""
    _: KW_ONLY
    body: bytes | None = None
    """None if it has not been read."""
    stream: Stream | None = None
    """The unread body of a reply that a backend got, or of a watch that a cache serves."""
    native: Any = None
    """The HTTP library's own response, if the program's sender got this from the server."""
    on_chunk: Callable[[bytes], None] | None = None
    """Must be given each piece of `native`'s unread body before the program is."""
    connection: socket.socket | None = None
    """For a watch that a cache serves: where the program's HTTP library can ask for it."""
    attempts: int = 1
    """How often the request was sent."""

    @property
    def ok(self) -> bool:
        return 200 <= self.status <= 299

    def refusal(self, doing: str) -> ApiError:
        """The error for a reply that is not ok. `doing` reads like "list pods in namespace a"."""
        return refusal(doing, self.status, self.body or b"", self.headers)


def refusal(
    doing: str, status: int, body: bytes, headers: Mapping[str, str] | None = None
) -> ApiError:
    text = body.decode(errors="replace")
    cause = status_of(body).get("message") or " ".join(text.split())
    message = f"cannot {doing}: the server answered {status}: {cause[:_QUOTED_CHARACTERS]}"
    return ApiError(message, status=status, body=text, headers=headers)

"""Requests and responses, in the form that all layers share and no client library has."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from kcache.errors import ApiError
from kcache.objects.documents import dig, status_of
from kcache.objects.paths import Target
from kcache.transport.timeouts import Timeouts

# The most of a reply's text that an error message quotes.
_QUOTED_CHARACTERS = 500
_RELAYED = ("proxy", "exec", "attach", "portforward")
# These take a POST, answer a question and store nothing.
_REVIEW_GROUPS = ("authentication.k8s.io", "authorization.k8s.io")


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
    body: Any = None
    """JSON as dicts and lists, or else bytes."""
    timeouts: Timeouts = Timeouts()  # noqa: RUF009 (immutable)
    native: Any = None
    """For the adapter to tell its own backend more, such as form fields. None if kcache asks."""
    own_credentials: bool = True
    """Whether it is made as the client's user. Each attempt then gets the current credentials."""
    streaming: bool = False
    """It lasts long, as a watch does, so it must not hold a connection that other requests need."""
    buffered: bool = True
    """Whether to read the whole body before returning. That of a refusal is always read."""
    max_bytes: int | None = None
    """A buffered body that is longer raises ResponseTooLargeError."""
    throttled: bool = True
    retries: int | None = None
    """Fewer retries than the client's, for callers with a backoff of their own."""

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

    def rewind(self, body: bytes) -> None:  # noqa: B027
        """kcache has read the body. Let the program read it again from `Response.native`."""

    def tap(self, listener: Callable[[bytes], None]) -> None:  # noqa: B027
        """Pass the body to `listener`, on any thread, no later than the program can read it."""


class Response:
    """The server's reply, or a cache's in its place."""

    __slots__ = ("_body", "attempts", "headers", "native", "status", "stream")

    def __init__(
        self,
        status: int,
        headers: Mapping[str, str],
        *,
        body: bytes | None = None,
        stream: Stream | None = None,
        native: Any = None,
    ) -> None:
        self.status = status
        self.headers = headers
        """Looked up without regard to case."""
        self.stream = stream
        self.native = native
        """The library's own response. If None, the adapter makes one from `body` or `stream`."""
        self.attempts = 1
        """How often the request was sent."""
        self._body = body

    @property
    def ok(self) -> bool:
        return 200 <= self.status <= 299

    @property
    def body(self) -> bytes | None:
        """None while it is still in `stream`."""
        return self._body

    @body.setter
    def body(self, body: bytes) -> None:
        self._body = body

    def model(self, type_name: str) -> Any | None:
        """The body as the library's model of this name, where a cache can skip the JSON."""
        return None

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

"""A request as the transport takes it, and the reply that it gives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from kcache.errors import ApiError
from kcache.objects.documents import dig, status_of
from kcache.objects.paths import Target

# The most of a reply's text that an error message quotes.
_QUOTED_CHARACTERS = 500
_RELAYED = ("proxy", "exec", "attach", "portforward")
# These take a POST, answer a question and store nothing.
_REVIEW_GROUPS = ("authentication.k8s.io", "authorization.k8s.io")


@dataclass(slots=True, kw_only=True, repr=False)  # No repr: headers and body hold secrets.
class Request:
    method: str
    url: str
    target: Target | None = None
    query: list[tuple[str, Any]] = field(default_factory=list)
    headers: dict[str, str] = field(default_factory=dict)
    body: Any = None
    post_params: Any = None
    timeout: Any = None
    """As the stock `_request_timeout`. A total covers queueing and every attempt."""
    own_credentials: bool = True
    """Whether each attempt gets the configuration's current credentials."""
    streaming: bool = False
    """A watch or followed log: it lasts long, so it must not hold what other requests need."""
    buffered: bool = True
    """Whether to read the whole body. That of a refusal is always read."""
    throttled: bool = True
    retries: int | None = None
    """Fewer retries than the client's, for callers with a backoff of their own."""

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
    def may_store(self) -> bool:
        """Whether it can change what etcd holds."""
        target = self.target
        if target and (target.group in _REVIEW_GROUPS or target.subresource == "token"):
            return False
        return not (self.is_read or self.is_relayed or self._is_dry_run())

    def _is_dry_run(self) -> bool:
        # The server takes a delete's options from its body if it has one, and else from the query.
        if self.method == "DELETE" and self.body is not None:
            return bool(dig(self.body, "dryRun"))
        in_query = any(name == "dryRun" and value for name, value in self.query)
        evicting = self.target is not None and self.target.subresource == "eviction"
        return in_query or (evicting and bool(dig(self.body, "deleteOptions", "dryRun")))

    def __str__(self) -> str:
        """For messages. The query and the host are left out, as they may hold secrets."""
        return f"{self.method} {urlsplit(self.url).path}"


@dataclass(slots=True, repr=False)
class Reply:
    response: aiohttp.ClientResponse
    """Still readable by the caller, even if `body` has been read."""
    body: bytes | None

    @property
    def status(self) -> int:
        return self.response.status

    @property
    def ok(self) -> bool:
        return 200 <= self.response.status <= 299

    def refusal(self, doing: str) -> ApiError:
        """The error for a reply that is not ok. `doing` reads like "list pods in namespace a"."""
        return refusal(doing, self.status, self.body or b"", self.response.headers)


def refusal(
    doing: str, status: int, body: bytes, headers: Mapping[str, str] | None = None
) -> ApiError:
    text = body.decode(errors="replace")
    cause = status_of(body).get("message") or " ".join(text.split())
    message = f"cannot {doing}: the server answered {status}: {cause[:_QUOTED_CHARACTERS]}"
    return ApiError(message, status=status, body=text, headers=headers)

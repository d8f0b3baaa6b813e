"""Which failures may be tried again, and after how long."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Literal

from kcache.objects.documents import status_of
from kcache.objects.resources import is_built_in
from kcache.transport.backend import Failure
from kcache.transport.messages import Request, Response
from kcache.util.backoff import Backoff

RetryReason = Literal[
    "overload", "rate_limit", "initializing", "server_error", "connection", "credentials"
]
"""Why a request is sent again. Only `overload` makes the throttle hold other requests back."""

# The apiserver asks for 32 s at most. A proxy's hour would look like a hang.
_LONGEST_RETRY_AFTER = 120.0
# Ten tries at a connection span about 15 s, which outlasts an apiserver's restart.
_AFTER_NO_REPLY = Backoff(0.1, 2.0)
_AFTER_REFUSAL = Backoff(0.5, 8.0)
# The server has said how long to wait. This only keeps `Retry-After: 0` from making a hot loop.
_AFTER_RETRY_AFTER = Backoff(0.05, 0.05)
_SECONDS = re.compile(r"[0-9]+(\.[0-9]+)?")
# What an apiserver says while it, or its watch cache for one resource, starts or stops.
_NOT_READY = re.compile(rb"\(re\)initializing|apiserver (is shutting down|hasn't been fully init)")
# The message of a `Status` that only passes on the overload of etcd, or of a server behind a proxy.
_ONLY_TOO_MANY = re.compile(
    r"(etcdserver: |the server has received )?too many requests(\W*|.{,30}try again later.*)", re.I
)


def retry_after(headers: Mapping[str, str] | None) -> float | None:
    """The seconds that a reply asks for, at most 120. None if absent, malformed or a date.

    A date would need the server's clock, and the apiserver never sends one.
    """
    text = next((v for k, v in (headers or {}).items() if k.lower() == "retry-after"), "").strip()
    return min(float(text), _LONGEST_RETRY_AFTER) if _SECONDS.fullmatch(text) else None


def reason_in_response(request: Request, response: Response) -> RetryReason | None:
    """Why this reply is worth another try; None if it is the answer."""
    if response.status < 429 or request.is_relayed:
        return None
    if response.status == 429:
        return _reason_in_429(request, response)
    # A write that met a server error may still have been applied.
    is_transient = response.status >= 500 and "Retry-After" in response.headers
    return "server_error" if is_transient and request.is_read else None


def reason_in_failure(request: Request, failure: Failure) -> RetryReason | None:
    """Why an attempt that got no whole reply is worth another; None if it is not, or not safe."""
    # The caller chose the timeouts, and a certificate is no better the second time.
    can_repeat = request.is_read and not request.is_relayed
    return "connection" if failure == "not_sent" or (failure == "cut" and can_repeat) else None


def delay_before(retry: int, response: Response | None) -> float:
    """Seconds to wait before the retry of this number, counted from 1."""
    if response is None:
        return _AFTER_NO_REPLY.delay(retry)
    asked = retry_after(response.headers)
    if asked is None:
        return _AFTER_REFUSAL.delay(retry)
    return _AFTER_RETRY_AFTER.delay(retry, at_least=asked)


def _reason_in_429(request: Request, response: Response) -> RetryReason | None:
    """Priority and fairness, max-in-flight and proxies refuse with text, before any handler runs.

    A `Status` with a message of its own comes from further in: from admission, which sees only
    writes, or from an extension server. So the apiserver had room for the request, and the refusal
    says nothing about other requests.
    """
    body = response.body or b""
    status = status_of(body)
    if status and request.target and request.target.subresource == "eviction":
        # Webhooks deny evictions with 429 too. They name no budget, and send no Retry-After.
        names_budget = b"disruptionbudget" in body.lower().replace(b" ", b"")
        if names_budget or "Retry-After" not in response.headers:
            return None
    if _NOT_READY.search(body):
        return "initializing"
    message = str(status.get("message") or "")
    names_its_cause = message and not _ONLY_TOO_MANY.fullmatch(message)
    may_be_extension = request.target is not None and not is_built_in(request.target.group)
    is_from_further_in = names_its_cause and (may_be_extension or not request.is_read)
    return "rate_limit" if is_from_further_in else "overload"

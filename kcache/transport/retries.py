"""Which failures may be tried again, and after how long."""

from __future__ import annotations

import random
import re
import ssl
from collections.abc import Mapping
from typing import Literal

import aiohttp

from kcache.objects.documents import status_of
from kcache.transport.messages import Reply, Request

Reason = Literal["overload", "initializing", "server_error", "connection", "credentials"]

# The apiserver asks for 32 s at most. A proxy's hour would look like a hang.
_LONGEST_RETRY_AFTER = 120.0
# So that `Retry-After: 0` makes no hot loop.
_SHORTEST_DELAY = 0.05
_JITTER = 0.25
# Ten tries at a connection span about 15 s, which outlasts an apiserver's restart.
_CONNECTION_BACKOFF = (0.1, 2.0)
_REFUSAL_BACKOFF = (0.5, 8.0)
_SECONDS = re.compile(r"[0-9]+(\.[0-9]+)?")


def retry_after(headers: Mapping[str, str] | None) -> float | None:
    """The seconds that a reply asks for, at most 120. None if absent, malformed or a date.

    A date would need the server's clock, and the apiserver never sends one.
    """
    text = next((v for k, v in (headers or {}).items() if k.lower() == "retry-after"), "").strip()
    return min(float(text), _LONGEST_RETRY_AFTER) if _SECONDS.fullmatch(text) else None


def reason_in_reply(request: Request, reply: Reply) -> Reason | None:
    """Why this reply is worth another try; None if it is the answer."""
    if reply.status < 429 or request.is_relayed:
        return None
    asks_again = "Retry-After" in reply.response.headers
    if reply.status != 429:
        # A write that met a server error may still have been applied.
        return "server_error" if reply.status >= 500 and asks_again and request.is_read else None
    status = status_of(reply.body)
    if status and request.target and request.target.subresource == "eviction":
        # Webhooks deny evictions with 429 too, and name no budget.
        body = (reply.body or b"").lower()
        if not asks_again or b"disruptionbudget" in body or b"disruption budget" in body:
            return None
    return "initializing" if "(re)initializing" in str(status.get("message")) else "overload"


def reason_in_error(request: Request, error: Exception) -> Reason | None:
    """Why an attempt that got no whole reply is worth another; None if it is not, or not safe."""
    # The caller chose the timeouts, and a certificate is no better the second time.
    lasting = TimeoutError | aiohttp.ClientSSLError | aiohttp.ServerFingerprintMismatch
    if isinstance(error, lasting) or _is_tls_alert(error.__cause__):
        return None
    if isinstance(error, aiohttp.ClientConnectorError):  # Nothing was sent.
        return "connection"
    is_lost = isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError)
    return "connection" if is_lost and request.is_read and not request.is_relayed else None


def delay_before(retry: int, reply: Reply | None) -> float:
    """Seconds to wait before the retry of this number, counted from 1."""
    seconds = retry_after(reply.response.headers) if reply else None
    if seconds is None:
        first, longest = _REFUSAL_BACKOFF if reply else _CONNECTION_BACKOFF
        seconds = min(first * 2 ** min(retry - 1, 16), longest)
    # Only ever later than asked: requests refused together must not return together.
    return max(seconds, _SHORTEST_DELAY) * random.uniform(1, 1 + _JITTER)


def _is_tls_alert(error: BaseException | None) -> bool:
    reason = str(getattr(error, "reason", ""))
    return isinstance(error, ssl.SSLError) and ("CERTIFICATE" in reason or "UNKNOWN_CA" in reason)

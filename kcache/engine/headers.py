"""Tells from a request's headers what form of answer it wants, if a cache can know."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Literal

Form = Literal["objects", "PartialObjectMetadata", "PartialObjectMetadataList"]

# Any header that is not known here might change who asks, or what is answered.
_HARMLESS = frozenset(
    [
        *("accept", "accept-encoding", "connection", "content-type", "user-agent"),
        *("audit-id", "kubectl-command", "kubectl-session", "x-correlation-id", "x-request-id"),
        *("b3", "baggage", "newrelic", "sentry-trace", "traceparent", "tracestate"),
        *("uber-trace-id", "x-amzn-trace-id", "x-cloud-trace-context"),
    ]
)
_HARMLESS_PREFIXES = ("x-b3-", "x-datadog-", "ot-tracer-", "uberctx-")


def form_wanted(headers: Mapping[str, str]) -> Form | None:
    """None if the reply will not be JSON that kcache understands."""
    for name, value in headers.items():
        if name.lower() == "accept":
            return _form_of(value)
    return "objects"


@functools.lru_cache(maxsize=256)
def are_harmless(names: tuple[str, ...]) -> bool:
    lowered = map(str.lower, names)
    return all(name in _HARMLESS or name.startswith(_HARMLESS_PREFIXES) for name in lowered)


@functools.lru_cache(maxsize=256)
def _form_of(accept: str) -> Form | None:
    """The server takes the first choice that it can give, unless weights reorder them."""
    media_type, *parameters = accept.partition(",")[0].replace(" ", "").split(";")
    if "q=" in accept or media_type not in ("application/json", "*/*"):
        return None
    if not parameters:
        return "objects"
    form: Form
    for form in ("PartialObjectMetadata", "PartialObjectMetadataList"):
        if sorted(parameters) == [f"as={form}", "g=meta.k8s.io", "v=v1"]:
            return form
    return None

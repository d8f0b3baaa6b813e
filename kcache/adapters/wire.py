"""Repairs to calls that stock clients get wrong on the wire, whatever the library.

Each one applies only where the server would refuse the call, or the text would be corrupted.
"""

from __future__ import annotations

import contextlib
import json
import re
from typing import Any

from kcache.objects.resources import is_built_in
from kcache.transport.messages import Request

_JSON_PATCH = "application/json-patch+json"
_MERGE_PATCH = "application/merge-patch+json"
_STRATEGIC_PATCH = "application/strategic-merge-patch+json"
_APPLY_PATCH = "application/apply-patch+yaml"

# The server takes these with exactly six decimals, and Python leaves out a fraction of zero.
_MICRO_TIMES = {
    "leases": ("/spec/acquireTime", "/spec/renewTime"),
    "leasecandidates": ("/spec/pingTime", "/spec/renewTime"),
    "events": ("/eventTime", "/series/lastObservedTime"),
}
_TIME = re.compile(r"([\d-]+T\d\d:\d\d:\d\d)(?:\.(\d+))?(Z|[+-]\d\d:\d\d)")


def repair(request: Request) -> None:
    """Give a write the body and content type that the program meant.

    The old body is replaced and never edited, as it may be the program's own object.
    """
    target = request.target
    if request.body is None or target is None or request.is_relayed:
        return
    if isinstance(request.body, str | bytes):
        _repair_text(request)
    if request.method == "PATCH":
        _repair_patch_type(request, target.group)
    if target.plural in _MICRO_TIMES and is_built_in(target.group):
        request.body = _repair_times(request.body, _MICRO_TIMES[target.plural])


def is_log(request: Request) -> bool:
    """Whether the reply is a pod's log, which must not be parsed even if it looks like JSON."""
    target = request.target
    return target is not None and (target.plural, target.subresource) == ("pods", "log")


def log_text(body: bytes) -> str:
    """A container may print any bytes, and `limit_bytes` may cut a character in two."""
    return body.decode(errors="replace")


def _repair_text(request: Request) -> None:
    """Stock clients encode a body that is already JSON or YAML once more, as one JSON string."""
    content_type = request.headers.get("Content-Type", "application/json")
    if "json" in content_type:
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(document := json.loads(request.body), dict | list):
                request.body = document
        return
    if isinstance(request.body, str):
        request.body = request.body.encode()
    if content_type == _APPLY_PATCH:
        # The server ignores the parameter, and the libraries then leave the bytes alone.
        request.headers["Content-Type"] = f"{_APPLY_PATCH}; charset=utf-8"


def _repair_patch_type(request: Request, group: str) -> None:
    """A JSON patch is a list, and a merge patch is an object."""
    content_type = request.headers.get("Content-Type", "application/json")
    if isinstance(request.body, list):
        if content_type in (_MERGE_PATCH, _STRATEGIC_PATCH, "application/json"):
            request.headers["Content-Type"] = _JSON_PATCH
    elif isinstance(request.body, dict) and content_type in (_JSON_PATCH, "application/json"):
        request.headers["Content-Type"] = _STRATEGIC_PATCH if is_built_in(group) else _MERGE_PATCH


def _repair_times(body: Any, pointers: tuple[str, ...]) -> Any:
    if not isinstance(body, list):
        return _with_micro_times(body, "", pointers)
    return [
        step | {"value": _with_micro_times(step["value"], str(step.get("path")), pointers)}
        if isinstance(step, dict) and "value" in step
        else step
        for step in body
    ]


def _with_micro_times(value: Any, pointer: str, pointers: tuple[str, ...]) -> Any:
    """`pointer` is where the value stands in the object, as in a JSON patch."""
    if isinstance(value, dict) and any(each.startswith(f"{pointer}/") for each in pointers):
        return {
            key: _with_micro_times(item, f"{pointer}/{key}", pointers)
            for key, item in value.items()
        }
    if pointer in pointers and isinstance(value, str) and (time := _TIME.fullmatch(value)):
        seconds, fraction, zone = time.groups("")
        return f"{seconds}.{fraction[:6]:0<6}{zone}"
    return value

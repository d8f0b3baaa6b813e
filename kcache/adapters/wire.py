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

_JSON = "application/json"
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
_ASTRAL = re.compile(r"[\U00010000-\U0010ffff]")
# Among these are the characters that YAML forbids, or takes for line breaks.
_NEEDS_ESCAPE = re.compile(r"[\x7f-\uffff]")


def repair(request: Request) -> None:
    """Give a write the body and content type that the program meant.

    The old body is replaced and never edited, as it may be the program's own object.
    """
    target = request.target
    if request.body is None or target is None or request.is_relayed:
        return
    content_type = _content_type(request)
    if isinstance(request.body, str | bytes) and content_type.endswith(("json", _APPLY_PATCH)):
        request.body = _parse_json(request.body)
    if request.method == "PATCH":
        _repair_patch_type(request, target.group)
    if target.plural in _MICRO_TIMES and is_built_in(target.group):
        request.body = _repair_times(request.body, _MICRO_TIMES[target.plural])
    if content_type.endswith("yaml"):
        _repair_yaml(request)


def is_log(request: Request) -> bool:
    """Whether the reply is a pod's log, which must not be parsed even if it looks like JSON."""
    target = request.target
    return target is not None and (target.plural, target.subresource) == ("pods", "log")


def log_text(body: bytes) -> str:
    """A container may print any bytes, and `limit_bytes` may cut a character in two."""
    return body.decode(errors="replace")


def _content_type(request: Request) -> str:
    return request.headers.get("Content-Type", _JSON).partition(";")[0]


def _parse_json(text: str | bytes) -> Any:
    """Stock clients encode a body that is already JSON once more, as one JSON string."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(document := json.loads(text), dict | list):
            return document
    return text


def _repair_yaml(request: Request) -> None:
    """Stock clients send an apply patch through `json.dumps`, which YAML cannot always read."""
    body = request.body
    if isinstance(body, dict):
        text = json.dumps(body, ensure_ascii=False)
        if not _ASTRAL.search(text):
            return
        # `json.dumps` escapes an emoji as a surrogate pair, and the server's parser refuses those.
        body = _NEEDS_ESCAPE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    request.body = body.encode() if isinstance(body, str) else body
    # The server ignores the parameter, and the libraries then leave the bytes alone.
    request.headers["Content-Type"] = f"{_content_type(request)}; charset=utf-8"


def _repair_patch_type(request: Request, group: str) -> None:
    """A JSON patch is a list, and a merge patch is an object."""
    content_type, body = _content_type(request), request.body
    if isinstance(body, list | tuple) and content_type in (_MERGE_PATCH, _STRATEGIC_PATCH, _JSON):
        request.headers["Content-Type"] = _JSON_PATCH
    elif isinstance(body, dict) and content_type in (_JSON_PATCH, _JSON):
        request.headers["Content-Type"] = _STRATEGIC_PATCH if is_built_in(group) else _MERGE_PATCH
    elif content_type == _STRATEGIC_PATCH and not is_built_in(group) and _merges_plainly(body):
        # That type is DynamicClient's default, and custom resources refuse it.
        request.headers["Content-Type"] = _MERGE_PATCH


def _merges_plainly(patch: Any) -> bool:
    """Whether both kinds of merge give one result. They differ on lists, and on `$` directives."""
    if isinstance(patch, dict):
        return all(str(key)[:1] != "$" and _merges_plainly(each) for key, each in patch.items())
    return not isinstance(patch, list | tuple)


def _repair_times(body: Any, pointers: tuple[str, ...]) -> Any:
    if not isinstance(body, list | tuple):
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

"""Repairs to calls that stock clients get wrong on the wire, whatever the library.

Each one applies only where the server would refuse the call, or the text would be corrupted.
"""

from __future__ import annotations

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
# Among these are the characters that YAML forbids, or takes for line breaks.
_NEEDS_ESCAPE = re.compile(r"[\x7f-\uffff]")


def read_body(request: Request, sent: Any) -> Any:
    """Give a request the body that the library has encoded, and return what is to be sent.

    That differs, as may the request's content type, where the program meant something else.
    """
    if not isinstance(sent, str | bytes):
        return sent
    content_type = _content_type(request)
    request.body = data = sent if isinstance(sent, bytes) else sent.encode(errors="replace")
    request.body_size, target = len(data), request.target
    if target is None or request.is_relayed or not content_type.endswith(("json", _APPLY_PATCH)):
        return sent
    given = request.body = _parse_json(data)
    if isinstance(given, str):  # The program passed text, and the library has encoded it again.
        request.body = _parse_json(given.encode(errors="replace"))
    if request.method == "PATCH":
        _repair_patch_type(request, target.group)
    if target.plural in _MICRO_TIMES and is_built_in(target.group):
        request.body = _repair_times(request.body, _MICRO_TIMES[target.plural])
    if content_type == _APPLY_PATCH and not isinstance(request.body, bytes):
        return _as_yaml(request.body)
    if request.body == given:
        return sent
    return request.body if isinstance(request.body, bytes) else json.dumps(request.body)


def is_log(request: Request) -> bool:
    """Whether the reply is a pod's log, which must not be parsed even if it looks like JSON."""
    target = request.target
    return target is not None and (target.plural, target.subresource) == ("pods", "log")


def log_text(body: bytes) -> str:
    """A container may print any bytes, and `limit_bytes` may cut a character in two."""
    return body.decode(errors="replace")


def _content_type(request: Request) -> str:
    return request.headers.get("Content-Type", _JSON).partition(";")[0]


def _parse_json(text: bytes) -> Any:
    """The text itself if it is no JSON."""
    try:
        return json.loads(text)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
        return text


def _as_yaml(document: Any) -> bytes:
    """JSON that YAML can read. `json.dumps` writes an emoji as a surrogate pair, which it can't."""
    text = json.dumps(document, ensure_ascii=False)
    return _NEEDS_ESCAPE.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode()


def _repair_patch_type(request: Request, group: str) -> None:
    """A JSON patch is a list, and a merge patch is an object."""
    content_type, body = _content_type(request), request.body
    if isinstance(body, list) and content_type in (_MERGE_PATCH, _STRATEGIC_PATCH, _JSON):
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
    return not isinstance(patch, list)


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

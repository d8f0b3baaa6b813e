"""JSON patch, merge patch and strategic merge patch."""

from __future__ import annotations

from typing import Any

from kcache.objects.documents import dig
from kcache.testing.apiserver.messages import Document
from kcache.testing.apiserver.schemas import ANYTHING, MERGE_KEY, Schema, child
from kcache.testing.apiserver.status import StatusError, not_modelled, quote

_MAX_OPERATIONS = 10_000
_ORDER = "$setElementOrder/"
_REMOVE = "$deleteFromPrimitiveList/"


def json_patch(document: Document, operations: Any) -> Any:
    try:
        import jsonpatch
        import jsonpointer
    except ImportError:
        advice = "Install kcache's `testing` extra."
        raise not_modelled("JSON patches without the jsonpatch package", advice) from None
    if not isinstance(operations, list) or not all(isinstance(each, dict) for each in operations):
        raise StatusError(400, "error decoding patch: a JSON patch is a list of operations")
    if len(operations) > _MAX_OPERATIONS:
        limit = f"The allowed maximum operations in a JSON patch is {_MAX_OPERATIONS}"
        raise StatusError(413, f"Request entity too large: {limit}, got {len(operations)}")
    try:
        for operation in operations:
            # The server's library departs from RFC 6902 in these two, and operators rely on it.
            if operation.get("op") in ("test", "replace") and _lacks_last_key(document, operation):
                if operation["op"] == "test" and operation.get("value") is None:
                    continue
                if operation["op"] == "replace":
                    operation = operation | {"op": "add"}
            document = jsonpatch.apply_patch(document, [operation], in_place=True)
    except (jsonpatch.JsonPatchException, jsonpointer.JsonPointerException, TypeError, KeyError):
        message = "the server rejected our request due to an error in our request"
        raise StatusError(422, message, details={}) from None
    return document


def _lacks_last_key(document: Document, operation: Document) -> bool:
    import jsonpointer

    parent, key = jsonpointer.JsonPointer(str(operation["path"])).to_last(document)
    return isinstance(parent, dict) and key is not None and key not in parent


def merge_patch(target: Any, patch: Any) -> Any:
    if not isinstance(patch, dict):
        return patch
    result = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = merge_patch(result.get(key), value)
    return result


def strategic_patch(target: Any, patch: Document, schema: Schema) -> Document:
    directive = patch.get("$patch")
    if directive not in (None, "replace", "delete"):
        raise StatusError(500, f"unknown patch type: {directive} in map", reason="")
    if directive == "delete":
        return {}
    replace = directive == "replace" or schema.get("x-kubernetes-patch-strategy") == "replace"
    original = target if isinstance(target, dict) and not replace else {}
    result = dict(original)
    for key, value in patch.items():
        if key.startswith((_ORDER, _REMOVE, "$retainKeys")) and not isinstance(value, list):
            raise StatusError(400, f"invalid patch format of {key}")
    if "$retainKeys" in patch:
        result = {key: value for key, value in result.items() if key in patch["$retainKeys"]}
    for key, value in patch.items():
        field = child(schema, key) or ANYTHING
        if key.startswith(_REMOVE):
            key = key.removeprefix(_REMOVE)
            result[key] = [item for item in _items(result, key) if item not in value]
        elif key.startswith((_ORDER, "$patch", "$retainKeys")):
            continue
        elif value is None:
            result.pop(key, None)
        elif isinstance(value, dict):
            result[key] = strategic_patch(result.get(key), value, field)
        elif isinstance(value, list) and MERGE_KEY in field and key in result:
            result[key] = _merge_list(_items(result, key), value, field)
        elif isinstance(value, list):
            result[key] = [item for item in value if dig(item, "$patch") is None]
        else:
            result[key] = value
    for key in result:
        order = patch.get(_ORDER + key, patch.get(key))
        merge_key = (child(schema, key) or ANYTHING).get(MERGE_KEY)
        if merge_key is not None and isinstance(order, list) and isinstance(result[key], list):
            result[key] = _arrange(result[key], order, _items(original, key), merge_key)
    return result


def _items(document: Document, key: str) -> list[Any]:
    value = document.get(key)
    return value if isinstance(value, list) else []


def _merge_list(current: list[Any], patch: list[Any], schema: Schema) -> list[Any]:
    merge_key = schema[MERGE_KEY]
    if not merge_key:
        return current + [item for n, item in enumerate(patch) if item not in current + patch[:n]]
    if {"$patch": "replace"} in patch:
        return [item for item in patch if item != {"$patch": "replace"}]
    result = list(current)
    for item in patch:
        if not isinstance(item, dict) or merge_key not in item:
            message = f"map: {quote(item)} does not contain declared merge key: {merge_key}"
            raise StatusError(500, message, reason="")
        same = [n for n, each in enumerate(result) if each.get(merge_key) == item[merge_key]]
        if item.get("$patch") == "delete":
            result = [each for n, each in enumerate(result) if n not in same]
        elif same:
            result[same[0]] = strategic_patch(result[same[0]], item, schema["items"])
        else:
            result.append(strategic_patch(None, item, schema["items"]))
    return result


def _arrange(items: list[Any], order: list[Any], original: list[Any], merge_key: str) -> list[Any]:
    """Put the patch's items in its order, and ahead of the others unless they were behind them."""

    def identity(item: Any) -> Any:
        return item.get(merge_key) if isinstance(item, dict) else item

    wanted, before = list(map(identity, order)), list(map(identity, original))
    named = [item for item in items if identity(item) in wanted]
    named.sort(key=lambda item: wanted.index(identity(item)))
    others = [item for item in items if identity(item) not in wanted]
    result = []
    while named and others:
        pair = identity(others[0]), identity(named[0])
        known = all(each in before for each in pair)
        other_first = known and before.index(pair[0]) < before.index(pair[1])
        result.append((others if other_first else named).pop(0))
    return result + named + others

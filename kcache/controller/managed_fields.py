"""Reads from `metadata.managedFields` what a field manager last applied. It does no I/O.

`fieldsV1` is a tree with the shape of the object. A key `f:NAME` stands for a field of a map,
`k:JSON` for the item of a list that has those fields, `v:JSON` for an item of a set, and `.` for
the node itself. A leaf owns the whole value beneath it.
"""

from __future__ import annotations

import json
from typing import Any

from kcache.controller.documents import Document, field


def applied_fields(stored: Document, manager: str, subresource: str | None) -> Document | None:
    """The part of an object that a manager owns through apply, with its present values.

    None if the object does not tell. It may lack a field that is owned, as a Secret lacks
    `stringData`, and then nothing shows whether that value still holds.
    """
    wanted = manager, "Apply", subresource, stored.get("apiVersion")
    for entry in field(stored, "metadata", "managedFields") or ():
        if tuple(map(entry.get, ("manager", "operation", "subresource", "apiVersion"))) == wanted:
            try:
                return _from_map(stored, entry["fieldsV1"])
            except LookupError:
                return None
    return None


def _extract(value: Any, owned: Document) -> Any:
    if owned and isinstance(value, dict):
        return _from_map(value, owned)
    if owned and isinstance(value, list):
        return _from_list(value, owned)
    return value


def _from_map(value: Document, owned: Document) -> Document:
    names = {key.removeprefix("f:"): beneath for key, beneath in owned.items() if key != "."}
    return {name: _extract(value[name], beneath) for name, beneath in names.items()}


def _from_list(items: list[Any], owned: Document) -> list[Any]:
    by_index = {_index(items, key): beneath for key, beneath in owned.items() if key != "."}
    return [_extract(items[index], by_index[index]) for index in sorted(by_index)]


def _index(items: list[Any], key: str) -> int:
    form, wanted = key[0], json.loads(key[2:])
    for index, item in enumerate(items):
        if form == "v" and item == wanted:
            return index
        if form == "k" and isinstance(item, dict) and wanted.items() <= item.items():
            return index
    raise LookupError(key)

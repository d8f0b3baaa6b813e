"""Turns models into plain JSON values, whichever library or class they are of."""

from __future__ import annotations

import datetime
import enum
from collections.abc import Mapping
from typing import Any

UNKNOWN_FIELDS = "_kcache_unknown_fields"
"""Where, in `vars` of a generated model, the fields are kept that its class has no place for."""


def to_plain(value: Any) -> Any:
    """A copy of a value as the server's JSON would have it."""
    if isinstance(value, enum.Enum):
        return to_plain(value.value)
    if value is None or isinstance(value, str | int | float | bytes):
        return value
    if isinstance(value, Mapping):
        return {key: to_plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(each) for each in value]
    if isinstance(value, datetime.date):
        return value.isoformat().replace("+00:00", "Z")
    if hasattr(value, "attribute_map"):
        fields = {key: getattr(value, name) for name, key in value.attribute_map.items()}
        known = {key: each for key, each in fields.items() if each is not None}
        return to_plain(getattr(value, UNKNOWN_FIELDS, {}) | known)
    if hasattr(value, "to_dict"):
        return to_plain(value.to_dict())
    raise TypeError(f"a {type(value).__name__} cannot be part of a Kubernetes object")

"""Tests of whether an update deserves a reconcile. Each takes models or dicts."""

from __future__ import annotations

from typing import Any


def read(item: Any, field: str) -> Any:
    """A field, by its name in JSON, of a model or a dict."""
    if item is None or isinstance(item, dict):
        return item and item.get(field)
    return getattr(item, "".join(f"_{c.lower()}" if c.isupper() else c for c in field))


def generation_changed(old: Any, new: Any) -> bool:
    """The spec changed or deletion began. True for any update of a kind with no generation."""
    return (
        not read(read(new, "metadata"), "generation")
        or _differs("generation", old, new)
        or _differs("deletionTimestamp", old, new)
    )


def labels_changed(old: Any, new: Any) -> bool:
    return _differs("labels", old, new)


def annotations_changed(old: Any, new: Any) -> bool:
    return _differs("annotations", old, new)


def _differs(field: str, old: Any, new: Any) -> bool:
    before, after = (read(read(item, "metadata"), field) or None for item in (old, new))
    return before != after

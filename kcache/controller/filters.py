"""Tests of whether an update deserves a reconcile. Each takes models or dicts."""

from __future__ import annotations

from typing import Any

from kcache.controller.documents import field


def generation_changed(old: Any, new: Any) -> bool:
    """The spec changed or deletion began. True for any update of a kind with no generation."""
    return (
        not field(new, "metadata", "generation")
        or _differs("generation", old, new)
        or _differs("deletionTimestamp", old, new)
    )


def labels_changed(old: Any, new: Any) -> bool:
    """A label was added, changed or removed."""
    return _differs("labels", old, new)


def annotations_changed(old: Any, new: Any) -> bool:
    """An annotation was added, changed or removed."""
    return _differs("annotations", old, new)


def _differs(name: str, old: Any, new: Any) -> bool:
    before, after = (field(item, "metadata", name) or None for item in (old, new))
    return before != after

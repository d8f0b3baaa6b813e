"""Status conditions, in the shape of Kubernetes' `metav1.Condition`."""

from __future__ import annotations

import datetime
from typing import TYPE_CHECKING, Any, overload

import kcache
from kcache.controller.documents import Document, field, timestamp
from kcache.objects.resources import custom_name
from kcache.util.checks import check_text

if TYPE_CHECKING:
    from kcache.typed import Condition, CustomResource


def find_condition(item: Any, type: str) -> Any:
    """The condition of that type in an object's status, or None."""
    conditions = field(item, "status", "conditions") or ()
    return next((each for each in conditions if field(each, "type") == type), None)


@overload
def make_condition(
    item: CustomResource, type: str, status: bool | None, reason: str, message: str = ""
) -> Condition: ...
@overload
def make_condition(
    item: Any, type: str, status: bool | None, reason: str, message: str = ""
) -> Document: ...
def make_condition(
    item: Any, type: str, status: bool | None, reason: str, message: str = ""
) -> Condition | Document:
    """A condition for an object's status, which says what generation of it was observed.

    `status` None means Unknown. While the status stays as the object has it, so does
    `lastTransitionTime`, so applying an unchanged condition again changes nothing. It is a
    `kcache.Condition` for a `CustomResource`, and otherwise a dict.
    """
    check_text("a condition's type", type)
    check_text("a condition's reason", reason)
    if not isinstance(status, bool | None):
        raise TypeError(f"a condition's status must be True, False or None, not {status!r}")
    text = "Unknown" if status is None else str(status)
    before = find_condition(item, type)
    since = field(before, "lastTransitionTime") if field(before, "status") == text else None
    if isinstance(since, datetime.datetime):
        since = timestamp(since)
    condition: Document = {"type": type, "status": text, "reason": reason, "message": message}
    condition["lastTransitionTime"] = since or timestamp()
    if generation := field(item, "metadata", "generation"):
        condition["observedGeneration"] = generation
    return kcache.Condition(**condition) if custom_name(item.__class__) else condition

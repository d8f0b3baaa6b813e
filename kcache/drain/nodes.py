"""The little that a drain needs to know of a node."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from kcache.drain.alarm import Alarm, parse_date

_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")
_ILL = {
    ("Ready", "False"): "been NotReady",
    ("Ready", "Unknown"): "been NotReady",
    ("ReadonlyFilesystem", "True"): "had a read-only filesystem",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Node:
    uid: str
    cordoned: bool
    illness: tuple[float, str] | None
    """Since when it has been unable to end its pods, and how."""
    volumes: frozenset[str]
    """The names in `status.volumesAttached`."""

    @classmethod
    def parse(cls, document: Mapping[str, Any]) -> Self:
        status = document.get("status") or {}
        illnesses = [
            (since, text)
            for condition in status.get("conditions") or ()
            if (text := _ILL.get((condition.get("type"), condition.get("status"))))
            and (since := parse_date(condition.get("lastTransitionTime"))) is not None
        ]
        return cls(
            uid=document["metadata"]["uid"],
            cordoned=bool((document.get("spec") or {}).get("unschedulable")),
            illness=min(illnesses, default=None),
            volumes=frozenset(each["name"] for each in status.get("volumesAttached") or ()),
        )

    def ill_for(self, seconds: float, alarm: Alarm) -> str | None:
        """What has been wrong with it for that long, if anything."""
        if self.illness is None or not alarm.reached_date(self.illness[0] + seconds):
            return None
        return f"the node has {self.illness[1]} for over {seconds:g} s"


def check_node_name(name: str) -> None:
    """The name goes into a path and a field selector, where an empty one means other things."""
    if not isinstance(name, str):
        raise TypeError(f"name a node by a string, not by a {type(name).__name__}")
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"{name!r} is not a node name: at most 253 lowercase letters, digits, '-' or '.'"
        )

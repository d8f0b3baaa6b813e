"""Nodes, as a drain sees them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from kcache.drain.wakeup import Wakeup, parse_date

WORKLOADS_ANNOTATION = "drain.kcache.io/workloads"
"""A node has this annotation from a roll's first eviction until its workloads are whole again."""

_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")
_UNHEALTHY = {
    ("Ready", "False"): "been NotReady",
    ("Ready", "Unknown"): "been NotReady",
    ("ReadonlyFilesystem", "True"): "had a read-only filesystem",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Node:
    """The fields of a node that a drain depends on. Heartbeats do not change them."""

    uid: str
    cordoned: bool
    problem: tuple[float, str] | None
    """Since when its kubelet has been unable to stop pods, and why."""
    volumes: frozenset[str]
    """The names in `status.volumesAttached`."""
    workloads: str | None
    """The value of WORKLOADS_ANNOTATION."""

    @classmethod
    def parse(cls, document: Mapping[str, Any]) -> Self:
        status = document.get("status") or {}
        problems = [
            (since, text)
            for condition in status.get("conditions") or ()
            if (text := _UNHEALTHY.get((condition.get("type"), condition.get("status"))))
            and (since := parse_date(condition.get("lastTransitionTime"))) is not None
        ]
        return cls(
            uid=document["metadata"]["uid"],
            cordoned=bool((document.get("spec") or {}).get("unschedulable")),
            problem=min(problems, default=None),
            volumes=frozenset(each["name"] for each in status.get("volumesAttached") or ()),
            workloads=(document["metadata"].get("annotations") or {}).get(WORKLOADS_ANNOTATION),
        )

    def unhealthy_for(self, seconds: float, wakeup: Wakeup) -> str | None:
        """What has been wrong with it for that long, if anything."""
        if self.problem is None or not wakeup.reached_date(self.problem[0] + seconds):
            return None
        return f"the node has {self.problem[1]} for over {seconds:g} s"


def check_node_name(name: str) -> None:
    """The name goes into a URL and a field selector, where other text would change the meaning."""
    if not isinstance(name, str):
        raise TypeError(f"name a node by a string, not by a {type(name).__name__}")
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"{name!r} is not a node name: at most 253 lowercase letters, digits, '-' or '.'"
        )

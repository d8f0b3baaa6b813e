"""The columns that `kubectl get` prints."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

from kcache.objects.documents import dig
from kcache.testing.apiserver.messages import Document
from kcache.testing.apiserver.resources import Resource

Column = Callable[[Document], Any]


def condition(document: Document, kind: str) -> str | None:
    """The status of one of an object's conditions."""
    conditions = dig(document, "status", "conditions") or ()
    return next((each.get("status") for each in conditions if each.get("type") == kind), None)


def _pod_ready(pod: Document) -> str:
    ready = sum(bool(each.get("ready")) for each in dig(pod, "status", "containerStatuses") or ())
    return f"{ready}/{len(dig(pod, 'spec', 'containers') or ())}"


def _phase(document: Document) -> Any:
    deleting = dig(document, "metadata", "deletionTimestamp")
    return "Terminating" if deleting else dig(document, "status", "phase")


def _node_status(node: Document) -> str:
    state = {"True": "Ready", None: "Unknown"}.get(condition(node, "Ready"), "NotReady")
    return state + (",SchedulingDisabled" if dig(node, "spec", "unschedulable") else "")


def _replicas_ready(document: Document) -> str:
    return f"{dig(document, 'status', 'readyReplicas') or 0}/{dig(document, 'spec', 'replicas')}"


def _age(document: Document) -> str:
    created = dig(document, "metadata", "creationTimestamp")
    if not created:
        return "<unknown>"
    seconds = max(0, int((datetime.now(UTC) - datetime.fromisoformat(created)).total_seconds()))
    units = (("d", 86400), ("h", 3600), ("m", 60))
    return next((f"{seconds // n}{unit}" for unit, n in units if seconds >= 2 * n), f"{seconds}s")


def _at(path: str) -> Column:
    return lambda document: dig(document, *path.lstrip(".").split("."))


_COLUMNS: dict[str, dict[str, Column]] = {
    "pods": {"Ready": _pod_ready, "Status": _phase},
    "nodes": {"Status": _node_status},
    "namespaces": {"Status": _phase},
    "services": {"Type": _at("spec.type"), "Cluster-IP": _at("spec.clusterIP")},
    "deployments.apps": {"Ready": _replicas_ready},
    "statefulsets.apps": {"Ready": _replicas_ready},
    "poddisruptionbudgets.policy": {"Allowed Disruptions": _at("status.disruptionsAllowed")},
}


def make_table(resource: Resource, documents: Sequence[Document]) -> Document:
    columns = {"Name": _at("metadata.name"), **_COLUMNS.get(str(resource), {})}
    for column in dig(resource.definition, "additionalPrinterColumns") or ():
        if "[" not in column["jsonPath"] and not column.get("priority"):
            columns[column["name"]] = _at(column["jsonPath"])
    columns["Age"] = _age
    common = {"type": "string", "description": "", "priority": 0}
    return {
        "columnDefinitions": [
            common | {"name": name, "format": "name" if name == "Name" else ""} for name in columns
        ],
        "rows": [{"cells": [read(each) for read in columns.values()]} for each in documents],
    }

"""Converts objects of the built-in resources that are a different form of another's objects."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from kcache.objects.documents import dig
from kcache.testing.apiserver.messages import Document, decode, encode

_EVENT_FIELDS = {
    "involvedObject": "regarding",
    "message": "note",
    "reportingComponent": "reportingController",
    "source": "deprecatedSource",
    "count": "deprecatedCount",
    "firstTimestamp": "deprecatedFirstTimestamp",
    "lastTimestamp": "deprecatedLastTimestamp",
}
# What autoscaling/v1 has no field for survives a read and a write in these annotations.
_ANNOTATED = {
    f"autoscaling.alpha.kubernetes.io/{name}": path
    for name, path in {
        "metrics": ("spec", "metrics"),
        "behavior": ("spec", "behavior"),
        "current-metrics": ("status", "currentMetrics"),
        "conditions": ("status", "conditions"),
    }.items()
}
# Where each version keeps a percentage of CPU: v1's field, and v2's list and key within a metric.
_CPU_FIELDS = (
    ("spec", "targetCPUUtilizationPercentage", "metrics", "target"),
    ("status", "currentCPUUtilizationPercentage", "currentMetrics", "current"),
)


class Conversion(NamedTuple):
    """How a resource's form of an object relates to the stored form. Both may edit their input."""

    storage: str
    to_stored: Callable[[Document], Document]
    from_stored: Callable[[Document], Document]


def cpu_metric(key: str, percentage: int) -> Document:
    """An autoscaling/v2 metric of CPU utilization, with `key` either `target` or `current`."""
    value = {"averageUtilization": percentage} | (
        {"type": "Utilization"} if key == "target" else {}
    )
    return {"type": "Resource", "resource": {"name": "cpu", key: value}}


def _renaming(names: Mapping[str, str]) -> Callable[[Document], Document]:
    return lambda document: {names.get(key, key): value for key, value in document.items()}


def _autoscaler_to_v2(document: Document) -> Document:
    annotations = document["metadata"].pop("annotations", None) or {}
    for name, (part, field) in _ANNOTATED.items():
        if name in annotations:
            document.setdefault(part, {})[field] = decode(annotations.pop(name).encode())
    if annotations:
        document["metadata"]["annotations"] = annotations
    for part, field, metrics, key in _CPU_FIELDS:
        if (percentage := document.get(part, {}).pop(field, None)) is not None:
            others = document[part].get(metrics) or []
            document[part][metrics] = [*others, cpu_metric(key, percentage)]
    return document


def _autoscaler_to_v1(document: Document) -> Document:
    for part, field, metrics, key in _CPU_FIELDS:
        for metric in dig(document, part, metrics) or ():
            percentage = dig(metric, "resource", key, "averageUtilization")
            if percentage is not None and metric == cpu_metric(key, percentage):
                document[part][field] = percentage
                document[part][metrics].remove(metric)
                break
    for name, (part, field) in _ANNOTATED.items():
        if value := document.get(part, {}).pop(field, None):
            document["metadata"].setdefault("annotations", {})[name] = encode(value).decode()
    if "status" in document:
        document["status"].setdefault("currentReplicas", 0)
    return document


CONVERSIONS = {
    "events.k8s.io/v1": Conversion(
        "events",
        _renaming({name: stored for stored, name in _EVENT_FIELDS.items()}),
        _renaming(_EVENT_FIELDS),
    ),
    "autoscaling/v1": Conversion(
        "horizontalpodautoscalers.autoscaling", _autoscaler_to_v2, _autoscaler_to_v1
    ),
}

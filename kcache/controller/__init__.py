"""A work queue, a reconcile loop on top of it, and leader election."""

from kcache.controller.controller import Controller
from kcache.controller.election import LeaderElection
from kcache.controller.filters import annotations_changed, generation_changed, labels_changed
from kcache.controller.keys import Key, Requeue
from kcache.controller.queue import WorkQueue
from kcache.controller.statistics import ControllerStatistics, ElectionStatistics, QueueStatistics

__all__ = [
    "Controller",
    "ControllerStatistics",
    "ElectionStatistics",
    "Key",
    "LeaderElection",
    "QueueStatistics",
    "Requeue",
    "WorkQueue",
    "annotations_changed",
    "generation_changed",
    "labels_changed",
]

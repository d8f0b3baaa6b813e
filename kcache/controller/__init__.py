"""A reconcile loop, its work queue, leader election, and the helpers that reconcilers need."""

from kcache.controller.applying import apply, apply_status
from kcache.controller.conditions import find_condition, make_condition
from kcache.controller.controller import Controller
from kcache.controller.election import LeaderElection
from kcache.controller.events import EventRecorder
from kcache.controller.filters import annotations_changed, generation_changed, labels_changed
from kcache.controller.finalizers import add_finalizer, finalize, remove_finalizer
from kcache.controller.keys import Key, Requeue
from kcache.controller.owners import OwnershipError, owner_reference
from kcache.controller.queue import WorkQueue
from kcache.controller.reads import read
from kcache.controller.statistics import ControllerStatistics, ElectionStatistics, QueueStatistics
from kcache.controller.threads import StoppedError, is_stopped

__all__ = [
    "Controller",
    "ControllerStatistics",
    "ElectionStatistics",
    "EventRecorder",
    "Key",
    "LeaderElection",
    "OwnershipError",
    "QueueStatistics",
    "Requeue",
    "StoppedError",
    "WorkQueue",
    "add_finalizer",
    "annotations_changed",
    "apply",
    "apply_status",
    "finalize",
    "find_condition",
    "generation_changed",
    "is_stopped",
    "labels_changed",
    "make_condition",
    "owner_reference",
    "read",
    "remove_finalizer",
]

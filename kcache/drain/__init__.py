"""Drains nodes from shared caches, and sends next to nothing while budgets block."""

from kcache.drain.drainer import Drainer
from kcache.drain.reports import DrainError, DrainEvent, DrainResult, Reason
from kcache.drain.rules import DrainRule
from kcache.drain.statistics import DrainStatistics

__all__ = [
    "DrainError",
    "DrainEvent",
    "DrainResult",
    "DrainRule",
    "DrainStatistics",
    "Drainer",
    "Reason",
]

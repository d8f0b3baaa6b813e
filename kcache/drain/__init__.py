"""Drains nodes from shared caches, and sends next to nothing while budgets block."""

from kcache.drain.drainer import Drainer
from kcache.drain.reports import DrainError, DrainEvent, DrainResult, Reason

__all__ = ["DrainError", "DrainEvent", "DrainResult", "Drainer", "Reason"]

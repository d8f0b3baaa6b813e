"""Structured log events, sent through the standard `logging` tree under `kcache`."""

from __future__ import annotations

import logging
from contextvars import ContextVar
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

Logger = structlog.stdlib.BoundLogger

is_guest: ContextVar[bool] = ContextVar("kcache.guest", default=False)
"""Set in the tasks of `install`. Their events are dropped unless the program has set up logging,
since Python would otherwise print them on the stderr of a program that never heard of kcache."""

# Waiting and not caching are no errors, so these two stay off stderr until logging is set up.
for _name in ("kcache.transport", "kcache.engine"):
    logging.getLogger(_name).addHandler(logging.NullHandler())


def get_logger(name: str, **fields: Any) -> Logger:
    """Fields go into the message, and onto the record as its attribute `kcache`."""
    # Every setting is given here, because `structlog.configure` belongs to the program.
    processors: list[Processor] = [structlog.stdlib.filter_by_level, _to_record]
    return Logger(logging.getLogger(name), processors, fields)


def _to_record(
    logger: logging.Logger, method: str, fields: EventDict
) -> tuple[tuple[str], dict[str, Any]]:
    if is_guest.get() and not logger.hasHandlers():
        raise structlog.DropEvent
    event, exc_info = fields.pop("event"), fields.pop("exc_info", None)
    rendered = [f"{name}={value!r}" for name, value in sorted(fields.items())]
    return (" ".join([event, *rendered]),), {"exc_info": exc_info, "extra": {"kcache": fields}}

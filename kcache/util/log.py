"""Structured log events, sent through the standard `logging` tree under `kcache`."""

from __future__ import annotations

import logging
from typing import Any

import structlog

logging.getLogger("kcache").addHandler(logging.NullHandler())

_render_fields = structlog.processors.KeyValueRenderer(sort_keys=True)


def get_logger(name: str, **fields: Any) -> structlog.stdlib.BoundLogger:
    """A logger that neither reads nor changes structlog's global configuration."""
    logger = structlog.stdlib.BoundLogger(
        logging.getLogger(name), [structlog.stdlib.filter_by_level, _to_record], {}
    )
    return logger.bind(**fields)


def _to_record(logger: Any, method: str, event: structlog.typing.EventDict) -> Any:
    """Fields go into the message, and onto the record as `kcache` for JSON formatters."""
    text, exc_info = event.pop("event"), event.pop("exc_info", None)
    message = f"{text} {_render_fields(logger, method, event)}".rstrip()
    return (message,), {"exc_info": exc_info, "extra": {"kcache": event}}

"""Structured log events, sent through the standard `logging` tree under `kcache`."""

from __future__ import annotations

import logging
from collections.abc import MutableMapping
from typing import Any

logging.getLogger("kcache").addHandler(logging.NullHandler())


class Logger(logging.LoggerAdapter[logging.Logger]):
    """Takes fields as keywords, and puts them into the message and onto the record as `kcache`."""

    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[str, dict[str, Any]]:
        exc_info = kwargs.pop("exc_info", None)
        fields = {**(self.extra or {}), **kwargs}
        rendered = [f"{name}={value!r}" for name, value in sorted(fields.items())]
        return " ".join([msg, *rendered]), {"exc_info": exc_info, "extra": {"kcache": fields}}


def get_logger(name: str, **fields: Any) -> Logger:
    return Logger(logging.getLogger(name), fields)

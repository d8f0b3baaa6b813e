"""Tells an exception that the program has thrown into a call from a failure of that call.

Time limits such as Celery's raise an ordinary `Exception` from a signal handler, at whatever line
is running. Code that carries on after any failure must let it pass, or the limit is lost.
"""

from __future__ import annotations

import itertools
import traceback
from types import FrameType


def is_from_signal_handler(error: BaseException) -> bool:
    """A handler is known by its argument: it is given the frame that it interrupts."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(_was_given(inner, outer) for outer, inner in itertools.pairwise(frames))


def _was_given(frame: FrameType, argument: object) -> bool:
    return any(
        each is argument
        for value in list(frame.f_locals.values())
        for each in (value if type(value) is tuple else [value])  # It may take `*args`.
    )

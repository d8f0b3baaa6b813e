"""Raises KeyboardInterrupt at a chosen point of kcache's code, as a signal handler might."""

import gc
import inspect
import itertools
import sys


def is_interrupted(call, point):
    """Interrupt a call at its nth point. False if it has fewer, and so ran to its end."""
    points, raised = itertools.count(), []

    def profile(frame, event, function):
        if _is_a_point(frame, event, function) and next(points) == point:
            raised.append(KeyboardInterrupt(f"{frame.f_code.co_qualname}:{frame.f_lineno}"))
            raise raised[0]

    gc.disable()  # Python ignores what is raised in a finalizer.
    try:
        sys.setprofile(profile)
        call()
    except KeyboardInterrupt as error:
        if error not in raised:
            raise
        return True
    finally:
        sys.setprofile(None)
        gc.enable()
    assert not raised, "the interruption was swallowed"
    return False


def _is_a_point(frame, event, function):
    """Python runs signal handlers when a function begins, and when a call into C returns."""
    if not frame.f_globals.get("__name__", "").startswith("kcache."):
        return False
    code = frame.f_code
    if event == "call":
        return not code.co_flags & inspect.CO_GENERATOR  # It also comes when one is finalized.
    # On Python 3.14, no `with` is safe just after it has taken its lock.
    return event == "c_return" and function.__name__ != "__enter__"

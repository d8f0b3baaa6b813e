"""Notices that the program has waited for a child process, such as kubectl."""

from __future__ import annotations

import signal
import sys

if sys.platform != "win32":
    import resource


def usage_of_children() -> object:
    """A value that changes whenever a child has been waited for, by any means."""
    if sys.platform == "win32":
        return None
    if signal.getsignal(signal.SIGCHLD) is signal.SIG_IGN:
        return object()  # The kernel then keeps no account, so a child may have ended at any time.
    return resource.getrusage(resource.RUSAGE_CHILDREN)

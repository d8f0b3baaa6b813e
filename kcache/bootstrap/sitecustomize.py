"""Starts kcache in an environment that never installed it, when this folder is on PYTHONPATH.

Any Python may import this, so it uses no recent syntax.
"""

import os
import sys


def _start():  # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    is_on = os.environ.get("KCACHE", "").strip().lower() not in ("", "off", "0", "false", "no")
    # Of `python -m kcache ARGUMENTS`, sys.argv has only "-m" and the arguments as yet.
    is_command = hasattr(sys, "orig_argv") and sys.orig_argv[-len(sys.argv) :][:1] == ["kcache"]
    if (is_on or is_command) and sys.version_info < (3, 11):
        sys.stderr.write("kcache: needs Python 3.11 or newer; running uncached\n")
    elif is_on or is_command:
        # Last, so that the program's own packages win.
        sys.path.append(os.path.dirname(os.path.dirname(here)))
        from kcache.clients.startup import start

        start(is_injected=True)
    # Python imports only the first `sitecustomize`, so this one makes way for the program's own.
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if "sitecustomize" not in str(error):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


_start()

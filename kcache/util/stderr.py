"""Messages for whoever runs a program. It imports next to nothing, since start-up needs it."""

import sys


def complain(problem: str) -> None:
    """One line on stderr. A program that never heard of kcache has not set up its logging."""
    if sys.stderr is not None:
        print(f"kcache: {problem}", file=sys.stderr)

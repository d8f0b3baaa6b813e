"""Shows in a terminal what each running drain is waiting for."""

from __future__ import annotations

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import timedelta

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from kcache.cli.output import Output, printable
from kcache.drain import Drainer, Reason
from kcache.drain.reports import count_pods
from kcache.util import clock

_REASONS_PER_NODE = 4


@contextlib.contextmanager
def showing_progress(drainer: Drainer, output: Output) -> Iterator[None]:
    """Keeps a display at the foot of the terminal, if stderr is one."""
    console, began = Console(stderr=True, soft_wrap=True), clock.now()
    if not sys.stderr.isatty() or console.is_dumb_terminal:
        yield
        return

    def render() -> Group:  # Runs in rich's thread.
        elapsed = timedelta(seconds=int(clock.now() - began))
        heading = f"{elapsed}  {output.count('drained')} of {len(output.nodes)} nodes drained"
        if failed := output.count("failed"):
            heading += f", {failed} failed"
        lines = [_line(heading, "bold")]
        for node, blocked in drainer.statistics().blocked.items():
            lines += _describe(node, blocked)
        return Group(*lines)

    output.is_live = True
    # What is printed meanwhile goes above the display. A stdout that is piped stays so.
    with Live(
        get_renderable=render, console=console, transient=True, redirect_stdout=sys.stdout.isatty()
    ):
        yield


def _describe(node: str, blocked: Mapping[str, Reason]) -> Iterator[Text]:
    by_reason = defaultdict[str, list[str]](list)
    # Pods that only wait their turn say least about what is wrong.
    for pod, reason in sorted(blocked.items(), key=lambda each: each[1].code == "queued"):
        by_reason[reason.message].append(pod)
    yield _line(
        f"{node}: waiting for {count_pods(len(blocked))}" if blocked else f"{node}: checking",
        "cyan",
    )
    for message, (pod, *others) in list(by_reason.items())[:_REASONS_PER_NODE]:
        yield _line(f"  {pod}{f' and {len(others)} more' if others else ''}: {message}")
    if (hidden := len(by_reason) - _REASONS_PER_NODE) > 0:
        yield _line(f"  and {hidden} other reasons")


def _line(text: str, style: str = "") -> Text:
    # As Text, since brackets in a server's message are not markup.
    return Text(printable(text), style, no_wrap=False, overflow="fold")

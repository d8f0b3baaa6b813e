"""Shows what each running drain is waiting for."""

from __future__ import annotations

import asyncio
import contextlib
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from datetime import timedelta

from rich.console import Console
from rich.live import Live
from rich.text import Text

from kcache.cli.output import Output, printable
from kcache.drain import Drainer
from kcache.drain.reports import count_pods
from kcache.util import clock
from kcache.util.tasks import cancel, start

_REASONS_PER_NODE = 4
# Seconds between summaries in a log. No event tells of a pod that is merely slow to terminate.
_SUMMARY_INTERVAL = 60.0


@contextlib.asynccontextmanager
async def showing_progress(drainer: Drainer, output: Output) -> AsyncIterator[None]:
    """Keeps a summary at the foot of the terminal, or without one prints it now and then."""
    console, began = Console(stderr=True), clock.now()

    def summary() -> str:  # Also called in rich's thread.
        elapsed = timedelta(seconds=int(clock.now() - began))
        heading = f"{elapsed}  {output.count('drained')} of {len(output.nodes)} nodes drained"
        if failed := output.count("failed"):
            heading += f", {failed} failed"
        return "\n".join([heading, *_describe(drainer)])

    async def print_summaries() -> None:
        while True:
            await asyncio.sleep(_SUMMARY_INTERVAL)
            output.complain(summary())

    if sys.stderr.isatty() and not console.is_dumb_terminal:
        output.is_live = True
        # What is printed meanwhile goes above the summary. A stdout that is piped stays so.
        with Live(
            # As Text, since brackets in a server's message are not markup.
            get_renderable=lambda: Text(printable(summary()), "cyan"),
            console=console,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
        ):
            yield
    else:
        task = start(print_summaries(), "print summaries")
        try:
            yield
        finally:
            await cancel(task)


def _describe(drainer: Drainer) -> Iterator[str]:
    for node, blocked in drainer.statistics().blocked.items():
        by_reason = defaultdict[str, list[str]](list)
        # Pods that only wait their turn say least about what is wrong.
        for pod, reason in sorted(blocked.items(), key=lambda each: each[1].code == "queued"):
            by_reason[reason.message].append(pod)
        awaited = count_pods(len(blocked)) if blocked else "its volumes or the apiserver"
        yield f"{node}: waiting for {awaited}"
        for message, (pod, *others) in list(by_reason.items())[:_REASONS_PER_NODE]:
            yield f"  {pod}{f' and {len(others)} more' if others else ''}: {message}"
        if (hidden := len(by_reason) - _REASONS_PER_NODE) > 0:
            yield f"  and {hidden} other reasons"

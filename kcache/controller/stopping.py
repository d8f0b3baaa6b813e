"""How work is brought to an end: by cancellation, or because a leader's term is over."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable
from contextvars import ContextVar
from typing import Any

from kcache import ApiClient, UsageError
from kcache.controller.failures import describe
from kcache.util import backoff, clock
from kcache.util.log import get_logger
from kcache.util.tasks import start

Job = Callable[[], Coroutine[Any, Any, None]]

_log = get_logger(__name__)


def is_cancelled_twice() -> bool:
    """Asks the task, since two cancellations in one turn of the loop raise only one error."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 1


async def stop(*tasks: asyncio.Task[Any], again_after: float | None = None) -> None:
    """Cancel tasks and wait until all have ended, cancelling again every `again_after` seconds.

    If the caller is cancelled meanwhile, that is passed on: a second Ctrl-C ends a grace period.
    """
    interruption = None
    pending = {task for task in tasks if not task.done()}
    stopped = list(pending)
    while pending := {task for task in pending if not task.done()}:
        for task in pending:
            task.cancel()
            if is_cancelled_twice():
                task.cancel()
        try:
            _, pending = await asyncio.wait(pending, timeout=again_after)
        except asyncio.CancelledError as error:
            interruption = error
        else:
            for task in pending:
                _log.warning("a cancelled task is still running", task=task.get_name())
    for task in stopped:
        if not task.cancelled() and (failure := task.exception()):
            _log.error("a task failed as it stopped", task=task.get_name(), exc_info=failure)
    if interruption is not None:
        raise interruption


async def run_together(jobs: Iterable[Job], name: str) -> None:
    """Run jobs until the first one ends. Then stop the others, and raise its error if any."""
    tasks = [start(job(), name) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await stop(*tasks)
    for error in [task.exception() for task in done]:
        if error is not None:
            raise error


class Term:
    """A stretch of leadership, which ends at `until` unless it is extended before then."""

    def __init__(self, until: float, is_leading: Callable[[], bool] | None = None) -> None:
        self.is_leading = is_leading or (lambda: self.held)
        """Whether the replica leads, in this term or a later one."""
        self._loop = asyncio.get_running_loop()
        self._catching_up = defaultdict[ApiClient, asyncio.Lock](asyncio.Lock)
        self._caught_up: set[ApiClient] = set()
        self.until = until
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self._timer = self._loop.call_later(until - clock.now(), self.end)

    @property
    def held(self) -> bool:
        # The clock comes first: after the process was paused, the timer has yet to run.
        return clock.now() < self.until and not self.ended.done()

    def extend(self, until: float) -> None:
        if self.held:
            self._timer.cancel()
            self.until, self._timer = until, self._loop.call_later(until - clock.now(), self.end)

    async def catch_up(self, api: ApiClient) -> None:
        """Wait until a client's caches have the last leader's writes. It asks once in a term."""
        async with self._catching_up[api]:
            failures = 0
            while api not in self._caught_up:
                try:
                    await api.catch_up()
                    self._caught_up.add(api)
                except UsageError:
                    raise
                except Exception as error:
                    failures += 1
                    _log.error("the leader's caches cannot catch up", error=describe(error))
                    await asyncio.sleep(backoff.RECONNECT.delay(failures))

    def end(self) -> None:
        self._timer.cancel()
        if not self.ended.done():
            self.ended.set_result(None)


current_term: ContextVar[Term | None] = ContextVar("kcache.term", default=None)
"""Set for a leader's work, so that controllers anywhere within it can tell loss from shutdown."""

"""Runs a reconcile function on the keys of a queue."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from kcache.controller.keys import Key, Requeue
from kcache.controller.queue import WorkQueue
from kcache.controller.stopping import Term, current_term, is_cancelled_twice, stop
from kcache.controller.threads import Threads, collecting, guard_writes
from kcache.util.log import get_logger
from kcache.util.tasks import Signal, start

# How long a reconcile's cleanup may take before it is cancelled once more.
_CLEANUP = 5.0


class HopelessError(Exception):
    """A failure that no retry can mend, but only a change to the key's own object."""


class Workers:
    """Takes keys from queues, reconciles them, and requeues each as its outcome asks."""

    def __init__(
        self,
        name: str,
        reconcile: Callable[[Key], Awaitable[object]],
        count: int,
        timeout: float | None,
        grace: float,
    ) -> None:
        self.capacity = 0
        self.results = dict.fromkeys(("success", "error", "requeue", "requeue_after"), 0)
        self.timeouts = 0
        self._name = name
        self._reconcile = reconcile
        self._count = count
        self._timeout = timeout
        self._grace = grace
        self._warned_of_result = False
        self._log = get_logger(__name__, controller=name)

    async def serve(self, queue: WorkQueue[Key]) -> None:
        """Work on a queue until cancelled. Each queue that is served has its own `count`."""
        running: set[asyncio.Task[None]] = set()
        busy: set[Key] = set()
        threads: Threads = set()
        signal, term = Signal(), current_term.get()

        def finished(task: asyncio.Task[None]) -> None:
            running.discard(task)
            signal.notify()

        def free(key: Key) -> None:
            busy.discard(key)
            signal.notify()

        self.capacity += self._count
        try:
            while True:
                await signal.until(lambda: len(busy) < self._count)
                key = await queue.get()
                if term is not None and not term.held:
                    # Leadership is lost, so start nothing until the election cancels this task.
                    await asyncio.Event().wait()
                busy.add(key)
                # A task each, so that no context variable or cancellation passes to the next key.
                with collecting(threads):
                    task = start(self._work_on(key, queue, free), f"{self._name} reconcile {key}")
                running.add(task)
                task.add_done_callback(finished)
        finally:
            self.capacity -= self._count
            try:
                await _wait_while_leading(running, term, self._grace)
            finally:
                await stop(*running, again_after=_CLEANUP)
            if threads:
                self._log.warning("waiting for cancelled functions to end", threads=len(threads))
            await _wait_while_leading(threads, term, None)

    async def _work_on(self, key: Key, queue: WorkQueue[Key], free: Callable[[Key], None]) -> None:
        # The controller may run for a thread. When that is cancelled, reconciles still get grace.
        guard_writes(None)
        threads: Threads = set()
        retry, after = True, None
        try:
            with collecting(threads):
                outcome, retry, after = await self._attempt(key)
            self.results[outcome] += 1
            free(key)
            if threads:  # One that timed out goes on, and no second may run for its key.
                await asyncio.wait(threads)
        finally:
            free(key)
            queue.done(key, retry=retry)
        if after is not None:
            queue.add(key, after=after)

    async def _attempt(self, key: Key) -> tuple[str, bool, float | None]:
        """The outcome's name, whether to retry with backoff, and else when to come again."""
        limit = asyncio.timeout(self._timeout)
        try:
            async with limit:
                answer = await self._reconcile(key)
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task is not None and task.cancelling():
                raise
            # It awaited something that was cancelled, which is a failure like any other.
            self._log.exception("reconcile failed", key=str(key))
        except HopelessError as error:
            self._log.error("reconcile failed until the object changes", error=str(error))
            return "error", False, None
        except Exception:
            self.timeouts += limit.expired()
            what = f"timed out after {self._timeout:g} s" if limit.expired() else "failed"
            self._log.exception(f"reconcile {what}", key=str(key))
        else:
            outcome, after = self._interpret(answer)
            return outcome, outcome == "requeue", after
        return "error", True, None

    def _interpret(self, answer: object) -> tuple[str, float | None]:
        if isinstance(answer, Requeue):
            return "requeue" if answer.after is None else "requeue_after", answer.after
        if answer is not None and not self._warned_of_result:
            self._warned_of_result = True
            self._log.warning(
                "reconcile's result is ignored: return None or Requeue(after=seconds)",
                returned=type(answer).__name__,
            )
        return "success", None


async def _wait_while_leading(
    work: Collection[asyncio.Future[Any]], term: Term | None, timeout: float | None
) -> None:
    """Wait for work to end, but not past the loss of the Lease or a second cancellation."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            while pending := [each for each in work if not each.done()]:
                if is_cancelled_twice() or (term is not None and not term.held):
                    break
                ends = [] if term is None else [term.ended]
                await asyncio.wait([*pending, *ends], return_when=asyncio.FIRST_COMPLETED)

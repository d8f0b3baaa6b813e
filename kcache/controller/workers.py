"""Runs a reconcile function on the keys of a queue."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Callable

from kcache.controller.keys import Key, Requeue
from kcache.controller.queue import WorkQueue
from kcache.controller.stopping import Term, current_term, is_cancelled_twice, stop
from kcache.util.log import get_logger
from kcache.util.tasks import Signal, start

Reconcile = Callable[[Key], Awaitable[Requeue | None]]

# How long a reconcile's cleanup may take before it is cancelled once more.
_CLEANUP = 5.0


class Workers:
    """Takes keys from queues, reconciles them, and requeues each as its outcome asks."""

    def __init__(
        self, name: str, reconcile: Reconcile, count: int, timeout: float | None, grace: float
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
        signal, term = Signal(), current_term.get()

        def finished(task: asyncio.Task[None]) -> None:
            running.discard(task)
            signal.notify()

        self.capacity += self._count
        try:
            while True:
                await signal.until(lambda: len(running) < self._count)
                key = await queue.get()
                if term is not None and not term.held:
                    # Leadership is lost, so start nothing until the election cancels this task.
                    await asyncio.Event().wait()
                # A task each, so that no context variable or cancellation passes to the next key.
                task = start(self._work_on(key, queue), f"{self._name} reconcile {key}")
                running.add(task)
                task.add_done_callback(finished)
        finally:
            self.capacity -= self._count
            try:
                if not is_cancelled_twice():
                    await self._allow_grace(running, signal, term)
            finally:
                await stop(*running, again_after=_CLEANUP)

    async def _allow_grace(
        self, running: set[asyncio.Task[None]], signal: Signal, term: Term | None
    ) -> None:
        def wake(_: object) -> None:
            signal.notify()

        with contextlib.ExitStack() as stack:
            if term is not None:
                term.ended.add_done_callback(wake)
                stack.callback(term.ended.remove_done_callback, wake)
            await signal.until(lambda: not running or (term and not term.held), self._grace)

    async def _work_on(self, key: Key, queue: WorkQueue[Key]) -> None:
        outcome, after = "error", None
        limit = asyncio.timeout(self._timeout)
        try:
            async with limit:
                result = self._reconcile(key)
                answer = await result if inspect.isawaitable(result) else result
            outcome, after = self._interpret(answer)
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task is not None and task.cancelling():
                queue.done(key, retry=True)
                raise
            # It awaited something that was cancelled, which is a failure like any other.
            self._log.exception("reconcile failed", key=str(key))
        except Exception:
            self.timeouts += limit.expired()
            what = f"timed out after {self._timeout:g} s" if limit.expired() else "failed"
            self._log.exception(f"reconcile {what}", key=str(key))
        self.results[outcome] += 1
        queue.done(key, retry=outcome in ("error", "requeue"))
        if after is not None:
            queue.add(key, after=after)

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

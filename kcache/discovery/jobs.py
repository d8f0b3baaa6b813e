"""Runs a piece of work once for all the callers that want it at the same time."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping

from kcache.errors import Error
from kcache.util.interruptions import is_from_signal_handler
from kcache.util.runtime import Runtime, Signal

Work = Callable[[], Awaitable[None]]


class _Job:
    """One run of a piece of work."""

    def __init__(self, ended: Signal) -> None:
        self.ended = ended
        self.has_ended = False
        self.has_succeeded = False
        self.error: Exception | None = None
        """If it has ended with neither this nor success, it was interrupted."""

    async def wait(self) -> None:
        await self.ended.until(lambda: self.has_ended)


class SharedJobs:
    """The work that is under way, by key. A caller that leaves does not fail the others.

    On an event loop each job is a task. Where a task would cost a thread, the first caller does
    the work itself, one job after another, and if it is interrupted the next caller starts over.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._running: dict[str, _Job] = {}

    def is_running(self, key: str) -> bool:
        return key in self._running

    async def run(self, works: Mapping[str, Work]) -> None:
        """Do each piece of work, or wait for the job that has its key. Raises the first error."""
        while works:
            self._runtime.check_usable()
            jobs = {
                key: self._running.get(key) or await self._start(key, work)
                for key, work in works.items()
            }
            for job in jobs.values():
                await job.wait()
            for job in jobs.values():
                if job.error is not None:
                    raise job.error.copy() if isinstance(job.error, Error) else job.error
            works = {key: works[key] for key, job in jobs.items() if not job.has_succeeded}

    async def _start(self, key: str, work: Work) -> _Job:
        job = _Job(self._runtime.signal())

        async def perform() -> None:
            try:
                await work()
            except Exception as error:
                if not is_from_signal_handler(error):  # That is meant for this caller alone.
                    job.error = error
                raise
            job.has_succeeded = True

        def end(_: object = None) -> None:
            del self._running[key]
            job.has_ended = True
            job.ended.notify()

        if self._runtime.tasks_are_threads:
            self._running[key] = job
            try:
                await perform()
            finally:
                end()
        else:
            self._runtime.spawn(perform(), f"discovery {key}").add_done_callback(end)
            self._running[key] = job
        return job

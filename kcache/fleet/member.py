"""One cluster of a fleet: its client, its health, and the tasks that must end before it leaves."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Coroutine
from typing import Any, cast

from kubernetes_asyncio.client.exceptions import ApiException

from kcache import ApiClient
from kcache.controller.failures import describe
from kcache.controller.stopping import stop
from kcache.util import clock
from kcache.util.log import get_logger
from kcache.util.tasks import Signal, start

# One failed probe may be one replica of the apiserver restarting.
_FAILURES = 2


class Member:
    """Probes one cluster's health, and owns the tasks that use its client."""

    def __init__(
        self, name: str, api: ApiClient, changed: Signal, period: float, timeout: float
    ) -> None:
        self.name = name
        self.api = api
        self.problem: str | None = None
        """Why it is unhealthy."""
        self.outages = 0
        self._changed = changed
        self._tasks: set[asyncio.Task[None]] = set()
        self._log = get_logger(__name__, cluster=name)
        self.spawn(self._keep_probing(period, timeout), contextvars.Context())

    def spawn(
        self, work: Coroutine[Any, Any, None], context: contextvars.Context
    ) -> asyncio.Task[None]:
        task = start(work, f"cluster {self.name}", context)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def interrupt(self) -> None:
        """Cancel its tasks a second time while it closes, which ends their grace period."""
        for task in self._tasks:
            task.cancel()

    async def close(self) -> None:
        try:
            await stop(*self._tasks)
        finally:
            await self.api.close()

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._log.error("work on a cluster failed", exc_info=error)

    async def _keep_probing(self, period: float, timeout: float) -> None:
        failures = 0
        while True:
            began = clock.now()
            problem = await self._probe(timeout)
            failures = failures + 1 if problem else 0
            if failures == _FAILURES:
                self.outages += 1
                self._log.warning("cluster is unhealthy", error=problem)
            elif self.problem and not problem:
                self._log.info("cluster is healthy again")
            if failures >= _FAILURES or (self.problem and not problem):
                self.problem = problem
                self._changed.notify()
            await asyncio.sleep(began + period - clock.now())

    async def _probe(self, timeout: float) -> str | None:
        try:
            await cast(Any, self.api).call_api(
                "/readyz",
                "GET",
                auth_settings=["BearerToken"],
                response_types_map={},
                _request_timeout=timeout,
            )
        except ApiException as error:
            # A cluster that hides this path has still answered, and accepted the credentials.
            return None if error.status in (403, 404) else f"/readyz: {describe(error)}"
        except Exception as error:
            return describe(error)
        return None

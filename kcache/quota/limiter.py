"""Holds one client's creates under a LoadQuota."""

from __future__ import annotations

import asyncio
import random
from typing import Any

import msgspec

from kcache.errors import Error, WriteBudgetError
from kcache.informers.subscriptions import Event
from kcache.objects.documents import dig
from kcache.objects.packing import key_of
from kcache.quota.activity import WATCH_DELAY, OwnCreates, is_finished
from kcache.quota.observer import Observer, key_in
from kcache.quota.pacing import Pacer
from kcache.transport.messages import Request, Response
from kcache.transport.quotas import QuotaLimiter
from kcache.transport.statistics import QuotaStatistics
from kcache.util import clock
from kcache.util.log import get_logger
from kcache.util.tasks import Signal, Tasks

_TICK = 0.1
# An apiserver that has just started refuses everyone for a moment, so a refusal must last.
_REFUSAL_PATIENCE = 10.0
# All processes see a place come free at the same moment. So each waits a random time before it
# takes one, this many seconds on average, which is long beside the delay of a watch.
_MEAN_CLAIM_DELAY = 1.0


class LoadLimiter(QuotaLimiter):
    """Admits a create when it can see the cluster, the Pacer allows one, and there is room."""

    def __init__(
        self,
        name: str,
        observer: Observer,
        tasks: Tasks,
        changes_per_second: float | None,
        max_active: int | None,
    ) -> None:
        self._name = name
        self._observer = observer
        self._tasks = tasks
        self._pacer = None if changes_per_second is None else Pacer(changes_per_second)
        self._max_active = max_active
        self._active: set[str] = set()
        self._own = OwnCreates()
        self._problem: str | None = None
        self._patient_until = clock.now() + _REFUSAL_PATIENCE
        self._changed = Signal()
        self._log = get_logger(__name__, quota=name)
        tasks.spawn(observer.start(tasks, self._see_own, self._see_counted), "quota start")
        tasks.spawn(self._keep_time(), "quota")

    def covers(self, request: Request) -> bool:
        target = request.target
        if target and target.name and self._observer.has(key_of(target.name, target.namespace)):
            return False  # An apply to an object that exists.
        document = _decoded(request.body)
        return document is None or self._observer.selects(document)

    async def admit(self, request: Request) -> None:
        while not self._observer.started:
            await self._check_allowed()
            await self._changed.until(lambda: self._observer.started, _REFUSAL_PATIENCE / 2)
        while True:
            await self._changed.until(lambda: self._is_open)
            if self._max_active is None or await self._claim_place():
                break
        self._own.sent()
        if self._pacer:
            self._pacer.spend()

    def finished(self, request: Request, response: Response | None) -> None:
        # After a lost reply or a server's error, the object may have been stored all the same.
        if response is None or response.status >= 500:
            self._own.may_have_added(None)
        elif response.status == 201 and self._may_be_shown(stored := _decoded(response.body)):
            self._own.may_have_added(dig(stored, "metadata", "uid"))
        else:
            self._own.added_nothing()
            if self._pacer and response.status != 201:
                self._pacer.refund()
            self._changed.notify()

    def cause(self) -> str:
        if self._problem or not self._observer.started:
            return f"it cannot see the load: {self._problem or 'its caches have not synced'}"
        causes = [f"the load is {self._pacer.load:,.0f} changes a second"] if self._pacer else []
        if self._max_active is not None:
            causes.append(f"{len(self._active):,} are active")
        return ", and ".join(causes)

    def statistics(self) -> QuotaStatistics:
        return QuotaStatistics(
            name=self._name,
            changes_per_second=self._pacer.load if self._pacer else 0.0,
            changes_per_create=self._pacer.changes_per_create if self._pacer else None,
            active=None if self._max_active is None else len(self._active),
            problem=self._problem,
        )

    @property
    def _is_open(self) -> bool:
        if self._problem:
            return False
        has_room = self._max_active is None or self._room > 0
        return has_room and (self._pacer is None or self._pacer.may_create)

    @property
    def _room(self) -> int:
        limit = self._max_active or 0
        # Two processes may yet take the last place together, so leave one spare if there are many.
        spare = limit > 2 and self._own.contended
        return limit - spare - len(self._active) - self._own.unseen

    def _may_be_shown(self, stored: Any) -> bool:
        """An admission webhook may have taken the object out of the selector."""
        return stored is None or self._observer.selects(stored)

    async def _check_allowed(self) -> None:
        if clock.now() < self._patient_until:
            return
        try:
            await self._observer.check_allowed(_REFUSAL_PATIENCE)
        except Error as error:
            message = f"the write was not sent: cannot apply {self._name}: {error}"
            raise WriteBudgetError(message) from error

    async def _claim_place(self) -> bool:
        """Wait for part of the random delay, and say whether the create may then go."""
        # The delay has no memory, so drawing it again whenever the room may have changed is fair.
        delay = random.expovariate(self._room / _MEAN_CLAIM_DELAY)
        await asyncio.sleep(min(delay, _TICK))
        return delay <= _TICK and self._is_open

    def _see_own(self, event: Event[Any]) -> None:
        if not event.initial:
            uid, is_new = dig(event.object, "metadata", "uid"), event.type == "ADDED"
            if is_new:
                self._own.see(uid)
            if self._pacer:
                (self._pacer.see_create if is_new else self._pacer.see_update)(uid)
        if self._max_active is None:
            return
        if event.type == "DELETED" or is_finished(event.object):
            self._active.discard(key_in(event))
        else:
            self._active.add(key_in(event))

    def _see_counted(self, event: Event[Any]) -> None:
        if self._pacer and not event.initial:
            self._pacer.see_change()

    async def _keep_time(self) -> None:
        while True:
            before = clock.now()
            await asyncio.sleep(_TICK)
            seconds = clock.now() - before
            if self._pacer and self._observer.started:
                self._pacer.advance(seconds)
            self._own.forget_old()
            self._note_problem()
            self._changed.notify()

    def _note_problem(self) -> None:
        problem = self._observer.failure
        if problem is None and self._own.overdue:
            problem = f"its watch has not shown an object that was created {WATCH_DELAY:g} s ago"
        if problem and not self._problem:
            self._log.warning("creates are held, since the load cannot be seen", error=problem)
        elif self._problem and not problem:
            self._log.info("the load can be seen again")
        self._problem = problem


def _decoded(body: Any) -> Any:
    """A body as JSON values, or None if it is absent or in another format."""
    try:
        return msgspec.json.decode(body) if isinstance(body, bytes | str) else body
    except (ValueError, RecursionError):
        return None

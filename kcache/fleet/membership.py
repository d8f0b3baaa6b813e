"""Which clusters are in a fleet, and the work that runs for each of them."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Mapping

from kcache.controller.stopping import stop
from kcache.controller.watches import ClusterWork
from kcache.fleet.member import Member
from kcache.util.tasks import Signal, clean_up, start


class Membership:
    """The state that a `Fleet` changes and its informers follow."""

    def __init__(self) -> None:
        self.members: Mapping[str, Member] = {}
        """Replaced and never edited, so that other threads can read it."""
        self.leaving: dict[str, asyncio.Task[None]] = {}
        """The tasks that close former members."""
        self.changed = Signal()
        """Notified when a cluster joins or leaves, or its health or a cache's state changes."""
        self.closed = False
        self.on_close: set[Callable[[], Awaitable[None]]] = set()
        self._on_join: list[Callable[[Member], None]] = []

    def add(self, member: Member) -> None:
        self.members = {**self.members, member.name: member}
        for callback in self._on_join:
            callback(member)
        self.changed.notify()

    def remove(self, name: str) -> asyncio.Task[None]:
        """Take a cluster out at once. The task ends when its work and its client have."""
        member = self.members[name]
        self.members = {other: kept for other, kept in self.members.items() if other != name}
        # In a task of its own, since the caller may be a reconcile that the departure cancels.
        task = self.leaving[name] = start(member.close(), f"cluster {name} leaving")
        task.add_done_callback(lambda _: self.leaving.pop(name))
        self.changed.notify()
        return task

    async def run_per_cluster(self, work: ClusterWork) -> None:
        tasks: set[asyncio.Task[None]] = set()
        # The work runs in this caller's context, and not in that of whoever calls `join`.
        context = contextvars.copy_context()

        def begin(member: Member) -> None:
            task = member.spawn(work(member.name, member.api), context.copy())
            tasks.add(task)
            task.add_done_callback(tasks.discard)

        self._on_join.append(begin)
        try:
            for member in self.members.values():
                begin(member)
            await self.changed.until(lambda: self.closed)
            if tasks:  # Each has been cancelled, and may be in its grace period.
                await asyncio.wait(tasks)
        finally:
            self._on_join.remove(begin)
            await stop(*tasks)

    async def close(self) -> None:
        self.closed = True
        members, interruption = list(self.members.values()), None
        for member in members:
            self.remove(member.name)
        self.changed.notify()
        while self.leaving:
            try:
                await asyncio.wait(self.leaving.values())
            except asyncio.CancelledError as error:
                # Cancelling the departures themselves would leave their clients open.
                interruption = error
                for member in members:
                    member.interrupt()
        await clean_up(*self.on_close)
        if interruption is not None:
            raise interruption

"""The informers and the state that all drains of one client share."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import math
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

from kubernetes_asyncio import client

from kcache import ApiClient, Error, Informer, Subscription, UsageError
from kcache.drain.budgets import BudgetTracker
from kcache.drain.failures import retrying
from kcache.drain.nodes import Node
from kcache.drain.volumes import Document, VolumeIndex
from kcache.drain.wakeup import Wakeup
from kcache.util import clock
from kcache.util.tasks import cancel, clean_up, start

T = TypeVar("T")

# How long unused informers keep running, so that nodes drained in turn share one list of pods.
_LINGER = 300.0

# By the client's id. An entry is removed when its informers stop, or its client closes.
_by_client: dict[int, SharedCaches] = {}


class Listener(Protocol):
    """A running drain, which is told when the cached cluster changes or a watch fails."""

    def changed(self, namespace: str | None) -> None: ...
    def watch_failed(self, error: Error) -> None: ...


class SharedCaches:
    """The six informers that a client's drains read, and the tasks that those drains start.

    They run while anyone has acquired them and for a while after, but not beyond the client.
    """

    @staticmethod
    def acquire(api: ApiClient) -> SharedCaches:
        """The client's one instance, started if need be. Call `release` when done."""
        caches = _by_client.get(id(api)) or _by_client.setdefault(id(api), SharedCaches(api))
        caches._users += 1
        return caches

    def __init__(self, api: ApiClient) -> None:
        self.budgets = BudgetTracker()
        self.nodes: dict[str, Node] = {}
        self.removing: set[str] = set()
        """UIDs of the pods that some drain has asked the server to remove."""
        self.listeners: dict[Listener, None] = {}
        """Oldest first, so that a freed slot goes to the drain that has waited longest."""
        self._api = api
        self._users = 0
        self._idle_until = math.inf
        self._closed = self._synced = False
        self._tasks: set[asyncio.Task[Any]] = set()
        self._wakeup = Wakeup()
        self._informers: list[Informer[Document]] = []
        self._subscriptions: list[Subscription] = []
        self.pods = self._watch(client.V1Pod)
        self._watch(client.V1Node, self._put_node, self._remove_node)
        self._watch(client.V1PodDisruptionBudget, self._put_budget, self._remove_budget)
        claims = self._watch(client.V1PersistentVolumeClaim, self._claim_seen, self._claim_seen)
        self.volumes = volumes = VolumeIndex(claims, self.nodes)
        self._volumes = self._watch(
            client.V1PersistentVolume, volumes.put_volume, volumes.remove_volume
        )
        self._watch(client.V1VolumeAttachment, self._put_attachment, self._remove_attachment)
        self._lifetime = start(self._close_when_unused(), "close unused drain caches")
        self._lifetime.add_done_callback(lambda _: self._mark_closed())

    async def wait_synced(self) -> None:
        for subscription in self._subscriptions:
            await retrying(subscription.wait_idle)
        if not self._synced:
            self._synced = True
            self.spawn(self._close_with_client(), "close drain caches with their client")

    def spawn(self, work: Coroutine[Any, Any, T], name: str) -> asyncio.Task[T]:
        """Start a task that is cancelled when the caches close, if it has not ended by then."""
        # In a new context, or a user's event handler would inherit `kcache.live()`.
        task = start(work, name, contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self._closed:
            task.cancel()
        return task

    def check_open(self) -> None:
        if self._closed:
            raise UsageError("the drainer's client is closed")

    def why_stale(self) -> str | None:
        """Which caches have lost contact with the server, if any have."""
        stale = [s for each in self._informers for s in each.statistics() if not s.fresh]
        if not stale:
            return None
        cause = next((f": {each.last_error}" for each in stale if each.last_error), "")
        return f"no word from the server about {', '.join(s.resource for s in stale)}{cause}"

    def notify(self, namespace: str | None = None) -> None:
        for listener in self.listeners:
            listener.changed(namespace)

    def release(self, *, linger: bool) -> None:
        self._users -= 1
        self._idle_until = clock.now() + (_LINGER if linger and self._synced else 0)
        self._wakeup.set()

    async def stop_if_idle(self) -> None:
        if not self._users:
            self._mark_closed()
            await asyncio.wait([self._lifetime])

    async def _close_when_unused(self) -> None:
        while not self._closed and (self._users or not self._wakeup.reached(self._idle_until)):
            await self._wakeup.wait()
        self._mark_closed()
        await clean_up(lambda: cancel(*self._tasks), *(each.close for each in self._informers))

    async def _close_with_client(self) -> None:
        # Closing a client closes its informers, and that ends the iteration over their events.
        with contextlib.suppress(UsageError):
            async for _ in self._volumes.events():
                pass
        self._mark_closed()

    def _mark_closed(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        if _by_client.get(id(self._api)) is self:
            del _by_client[id(self._api)]
        self._wakeup.set()
        self.notify()

    def _watch(
        self,
        model: type,
        put: Callable[[Document], None] | None = None,
        remove: Callable[[Document], None] | None = None,
    ) -> Informer[Document]:
        informer = self._api.informer(model, raw=True)
        self._informers.append(informer)
        self._subscriptions.append(
            informer.add_handler(on_add=put, on_update=put, on_delete=remove, on_error=self._failed)
        )
        return informer

    def _failed(self, error: Error) -> None:
        for listener in self.listeners:
            listener.watch_failed(error)

    def _put_node(self, document: Document) -> None:
        name, node = document["metadata"]["name"], Node.parse(document)
        if self.nodes.get(name) != node:  # Most updates are heartbeats.
            self.nodes[name] = node
            self.notify()

    def _remove_node(self, document: Document) -> None:
        self.nodes.pop(document["metadata"]["name"], None)
        self.notify()

    def _put_budget(self, document: Document) -> None:
        self.budgets.put(document)
        self.notify(document["metadata"]["namespace"])

    def _remove_budget(self, document: Document) -> None:
        self.budgets.remove(document)
        self.notify(document["metadata"]["namespace"])

    def _claim_seen(self, document: Document) -> None:
        self.notify(document["metadata"]["namespace"])

    def _put_attachment(self, document: Document) -> None:
        self.volumes.put_attachment(document)
        self.notify()

    def _remove_attachment(self, document: Document) -> None:
        self.volumes.remove_attachment(document)
        self.notify()

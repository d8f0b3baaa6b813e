"""The informers and the state that all drains of one client share."""

from __future__ import annotations

import asyncio
import contextvars
import math
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from kcache import ApiClient, Error, UsageError
from kcache.drain import webhooks
from kcache.drain.budgets import BudgetTracker
from kcache.drain.feed import Feed, Handler
from kcache.drain.nodes import Node
from kcache.drain.requests import Requests
from kcache.drain.rights import MissingRights
from kcache.drain.volumes import Document, VolumeIndex
from kcache.drain.wakeup import Wakeup
from kcache.util import clock
from kcache.util.tasks import cancel, clean_up, start

if TYPE_CHECKING:
    from kcache.drain.turn import Turn

T = TypeVar("T")

# How long unused informers keep running, so that nodes drained in turn share their lists.
_LINGER = 300.0

# By the client's id. An entry is removed when its informers stop, or its client closes.
_by_client: dict[int, SharedCaches] = {}


class Listener(Protocol):
    """A running drain, which is told when the cached cluster changes or a watch fails."""

    def changed(self, namespace: str | None) -> None: ...
    def watch_failed(self, error: Error) -> None: ...


class SharedCaches:
    """The five informers that a client's drains read, and the tasks that those drains start.

    They run while anyone has acquired them and for a while after, but not beyond the client.
    """

    @staticmethod
    def acquire(api: ApiClient, requests: Requests) -> SharedCaches:
        """The client's one instance, started if need be. Call `release` when done."""
        if (caches := _by_client.get(id(api))) is None:
            caches = _by_client[id(api)] = SharedCaches(api, requests)
        caches._users += 1
        return caches

    def __init__(self, api: ApiClient, requests: Requests) -> None:
        self.budgets = BudgetTracker()
        self.nodes: dict[str, Node] = {}
        self.removing: set[str] = set()
        """UIDs of the pods that some drain has asked the server to remove."""
        self.listeners: dict[Listener, None] = {}
        """Oldest first, so that a freed slot goes to the drain that has waited longest."""
        self.turns: set[Turn] = set()
        self.webhooks = webhooks.Webhooks(requests, self.spawn, self.notify)
        self.may_watch_pods = True
        self._api = api
        self._requests = requests
        self._users = 0
        self._idle_until = math.inf
        self._closed = self._synced = False
        self._tasks: set[asyncio.Task[Any]] = set()
        self._wakeup = Wakeup()
        self._nodes = self._feed("nodes", self._put_node, self._remove_node, self._lose_nodes)
        self._budgets = self._feed(
            "poddisruptionbudgets.policy", self._put_budget, self._remove_budget, self._lose_budgets
        )
        self._volume_feeds = [
            self._feed(resource, put, remove, self._lose_volumes)
            for resource, put, remove in (
                ("persistentvolumeclaims", self._claim_seen, self._claim_seen),
                ("persistentvolumes", self._put_volume, self._remove_volume),
                ("volumeattachments.storage.k8s.io", self._put_attachment, self._remove_attachment),
            )
        ]
        self.volumes = VolumeIndex(self._volume_feeds[0].informer, self.nodes)
        self._feeds = [self._nodes, self._budgets, *self._volume_feeds]
        self._lifetime = start(self._close_when_unused(), "close unused drain caches")
        self._lifetime.add_done_callback(lambda _: self._mark_closed())

    @property
    def watches_nodes(self) -> bool:
        return not self._nodes.is_lost

    @property
    def watches_budgets(self) -> bool:
        return not self._budgets.is_lost

    async def wait_synced(self) -> None:
        """Wait until each informer has synced, or turned out to be refused."""
        waits = [self.spawn(feed.wait_synced(), "sync drain caches") for feed in self._feeds]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_EXCEPTION)
        finally:
            await cancel(*waits)
            errors = [each.exception() for each in waits if not each.cancelled()]
        for error in filter(None, errors):
            raise error
        self.check_open()
        if not self._synced:
            self._synced = True
            for feed in self._feeds:
                self.spawn(self._close_with_client(feed), "close drain caches with their client")

    def note_missing_rights(self, missing: MissingRights) -> None:
        if not self.may_watch_pods:
            missing.note("lighter", "list and watch", "pods")
        for feed in (self._nodes, self._budgets):
            if feed.is_forbidden:
                missing.note("lighter", "list and watch", feed.resource)
        if any(feed.is_forbidden for feed in self._volume_feeds):
            for feed in self._volume_feeds:
                missing.note("safer", "list and watch", feed.resource)
        if self.webhooks.may_list is False:
            for resource in webhooks.RESOURCES:
                missing.note("lighter", "list", resource)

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
        feeds = (feed for feed in self._feeds if not feed.is_lost)
        stale = [s for feed in feeds for s in feed.informer.statistics() if not s.fresh]
        if not stale:
            return None
        cause = next((f": {each.last_error}" for each in stale if each.last_error), "")
        return f"no word from the server about {', '.join(s.resource for s in stale)}{cause}"

    def notify(self, namespace: str | None = None) -> None:
        for listener in self.listeners:
            listener.changed(namespace)

    def watch_failed(self, error: Error) -> None:
        for listener in self.listeners:
            listener.watch_failed(error)

    def release(self, *, linger: bool) -> None:
        self._users -= 1
        self._idle_until = clock.now() + (_LINGER if linger and self._synced else 0)
        self._wakeup.set()

    async def stop_if_idle(self) -> None:
        if not self._users:
            self._mark_closed()
            await asyncio.wait([self._lifetime])

    async def _close_when_unused(self) -> None:
        while not self._closed and (self._users or self._is_lingering()):
            await self._wakeup.wait()
        self._mark_closed()
        await clean_up(lambda: cancel(*self._tasks), *(f.informer.close for f in self._feeds))

    def _is_lingering(self) -> bool:
        # With no informer left there is nothing to share, and no way to see the client close.
        has_feeds = not all(feed.is_lost for feed in self._feeds)
        return has_feeds and not self._wakeup.reached(self._idle_until)

    async def _close_with_client(self, feed: Feed) -> None:
        await feed.wait_closed()
        if feed.is_lost:
            self._wakeup.set()
        else:
            self._mark_closed()

    def _mark_closed(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        if _by_client.get(id(self._api)) is self:
            del _by_client[id(self._api)]
        self._wakeup.set()
        self.notify()

    def _feed(self, resource: str, put: Handler, remove: Handler, lost: Callable[[], None]) -> Feed:
        return Feed(self._api, self._requests, resource, put, remove, self.watch_failed, lost)

    def _lose_nodes(self) -> None:
        self.nodes.clear()
        self.notify()

    def _lose_budgets(self) -> None:
        self.budgets.clear()
        self.notify()

    def _lose_volumes(self) -> None:
        """Half a picture of the volumes could make a drain wait for one that is meant to stay."""
        self.volumes.clear()
        for feed in self._volume_feeds:
            if not feed.is_lost:
                feed.drop()
                self.spawn(feed.informer.close(), "close a drain cache")
        self.notify()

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

    def _put_volume(self, document: Document) -> None:
        self.volumes.put_volume(document)

    def _remove_volume(self, document: Document) -> None:
        self.volumes.remove_volume(document)

    def _put_attachment(self, document: Document) -> None:
        self.volumes.put_attachment(document)
        self.notify()

    def _remove_attachment(self, document: Document) -> None:
        self.volumes.remove_attachment(document)
        self.notify()

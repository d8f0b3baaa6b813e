"""The caches and the knowledge that all drains of one client share."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from typing import Protocol

from kubernetes_asyncio import client

from kcache import ApiClient, Error, Informer, Subscription, UsageError
from kcache.drain.alarm import Alarm
from kcache.drain.budgets import Ledger
from kcache.drain.nodes import Node
from kcache.drain.volumes import Document, Volumes
from kcache.util.tasks import clean_up

# So that nodes drained one after another share one list of the cluster's pods.
_LINGER = 300.0

# An entry goes with its keeper task, and so with its client at the latest.
_clusters: dict[int, Cluster] = {}


class Listener(Protocol):
    def changed(self, namespace: str | None) -> None: ...
    def watch_failed(self, error: Error) -> None: ...


class Cluster:
    @staticmethod
    def hold(api: ApiClient) -> Cluster:
        """The client's one instance, started if need be. Call `release` when done."""
        api._tasks.check_usable()
        cluster = _clusters.get(id(api)) or _clusters.setdefault(id(api), Cluster(api))
        cluster._holders += 1
        return cluster

    def __init__(self, api: ApiClient) -> None:
        self.tasks = api._tasks
        self.ledger = Ledger()
        self.nodes: dict[str, Node] = {}
        self.removing: set[str] = set()
        """UIDs of the pods that some drain has asked the server to remove."""
        self.listeners: dict[Listener, None] = {}
        """Oldest first, so that a freed slot goes to the drain that has waited longest."""
        self._api = api
        self._holders = 0
        self._idle_until = math.inf
        self._closed = self._synced = False
        self._alarm = Alarm()
        self._informers: list[Informer[Document]] = []
        self._subscriptions: list[Subscription] = []
        self.pods = self._watch(client.V1Pod)
        self._watch(client.V1Node, self._put_node, self._remove_node)
        self._watch(client.V1PodDisruptionBudget, self._put_budget, self._remove_budget)
        claims = self._watch(client.V1PersistentVolumeClaim, self._claim_seen, self._claim_seen)
        self.volumes = Volumes(claims, self._watch(client.V1PersistentVolume), self.nodes)
        self._watch(client.V1VolumeAttachment, self._put_attachment, self._remove_attachment)
        self._keeper = self.tasks.spawn(self._keep(), "keep the drainer's caches")
        self._keeper.add_done_callback(lambda _: self._retire())

    async def wait_synced(self) -> None:
        for subscription in self._subscriptions:
            await subscription.wait_idle()
        self._synced = True

    def check_open(self) -> None:
        self.tasks.check_usable()
        if self._closed:
            raise UsageError("the drainer's caches were stopped")

    def trouble(self) -> str | None:
        """Which caches are out of touch with the server, if any are."""
        stale = [s for each in self._informers for s in each.statistics() if not s.fresh]
        if not stale:
            return None
        cause = next((f": {each.last_error}" for each in stale if each.last_error), "")
        return f"no word from the server about {', '.join(s.resource for s in stale)}{cause}"

    def notify(self, namespace: str | None = None) -> None:
        for listener in self.listeners:
            listener.changed(namespace)

    def release(self, *, linger: bool) -> None:
        self._holders -= 1
        self._idle_until = self._alarm.now + (_LINGER if linger and self._synced else 0)
        self._alarm.ring()

    async def stop_if_idle(self) -> None:
        if not self._holders:
            self._retire()
            await asyncio.wait([self._keeper])

    async def _keep(self) -> None:
        while not self._closed and (self._holders or not self._alarm.reached(self._idle_until)):
            await self._alarm.sleep()
        self._retire()
        await clean_up(*(informer.close for informer in self._informers))

    def _retire(self) -> None:
        self._closed = True
        if _clusters.get(id(self._api)) is self:
            del _clusters[id(self._api)]
        self._alarm.ring()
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
        self.ledger.put(document)
        self.notify(document["metadata"]["namespace"])

    def _remove_budget(self, document: Document) -> None:
        self.ledger.remove(document)
        self.notify(document["metadata"]["namespace"])

    def _claim_seen(self, document: Document) -> None:
        self.notify(document["metadata"]["namespace"])

    def _put_attachment(self, document: Document) -> None:
        self.volumes.put(document)
        self.notify()

    def _remove_attachment(self, document: Document) -> None:
        self.volumes.remove(document)
        self.notify()

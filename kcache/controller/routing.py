"""Turns the changes that a controller's informers see into keys in its queues."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from kcache import ApiClient, Events, Informer, UsageError
from kcache.controller.keys import Key
from kcache.controller.queue import QueueGroup, WorkQueue
from kcache.controller.stopping import Job
from kcache.controller.watches import Clusters, Watch, owners_of
from kcache.util.log import get_logger

Informers = dict[Watch, Informer[Any]]


class Router:
    """Knows the informers of a running controller, and queues the keys that their changes give."""

    def __init__(self, name: str, primary: Watch, queues: QueueGroup[Key]) -> None:
        self._name = name
        self._primary = primary
        self._queues = queues
        self._on_fleet = not isinstance(primary.source, ApiClient)
        self._following: dict[tuple[ApiClient | Clusters, str | None], Informers] = {}
        self._log = get_logger(__name__, controller=name)

    @contextlib.contextmanager
    def following(
        self, source: ApiClient | Clusters, cluster: str | None, informers: Informers
    ) -> Iterator[list[Job]]:
        """Subscribe to one cluster's informers, and give the jobs that route their changes."""
        jobs: list[Job] = []
        for watch, informer in informers.items():
            events = informer.events(old_on_update=watch.needs_old, resync=watch.resync)
            jobs.append(functools.partial(self._follow, cluster, watch, events))
        self._following[source, cluster] = informers
        try:
            yield jobs
        finally:
            del self._following[source, cluster]

    def informers_of(self, source: ApiClient | Clusters, cluster: str | None) -> Informers | None:
        return self._following.get((source, cluster))

    def objects_in(self, cluster: str | None) -> Informer[Any]:
        """The informer of the controller's own resource."""
        if (informers := self.informers_of(self._primary.source, cluster)) is None:
            where = "" if cluster is None else f" in cluster {cluster!r}"
            raise UsageError(f"controller {self._name} is not running{where}")
        return informers[self._primary]

    def queue_for(self, key: Key) -> WorkQueue[Key]:
        if not isinstance(key, Key):
            raise TypeError(f"expected a kcache.controller.Key, not a {type(key).__name__}")
        if self._on_fleet and key.cluster is None:
            raise ValueError(f"controller {self._name} runs on a fleet, so {key} needs a cluster")
        if key.cluster is not None and not self._on_fleet:
            raise ValueError(f"controller {self._name} runs on one cluster, so {key} may name none")
        return self._queues.of(key.cluster)

    def note_departure(self, informers: Informers) -> None:
        """When a cluster leaves the fleet, reconcile the keys that its objects map to."""
        with contextlib.suppress(UsageError):  # The program closed that cluster's client.
            for watch, informer in informers.items():
                for item in informer.by_key.values():
                    self._map(watch, item, None, low_priority=False)

    async def _follow(self, cluster: str | None, watch: Watch, events: Events[Any]) -> None:
        if watch.source is not self._primary.source:
            cluster = None  # Keys name the controller's own clusters, and this is not one.
        async with events:
            async for event in events:
                if not watch.passes(event):
                    continue
                low = event.initial or event.resync
                if watch is self._primary:
                    key = Key(event.name, event.namespace, cluster=cluster)
                    self._queues.of(cluster).add(key, low_priority=low)
                    continue
                # Map the old state too, since an object that changes owner concerns both owners.
                for item in (event.old, event.object):
                    if item is not None:
                        self._map(watch, item, cluster, low_priority=low)

    def _map(self, watch: Watch, item: Any, cluster: str | None, *, low_priority: bool) -> None:
        try:
            keys: Iterable[Key]
            keys = owners_of(item, self.objects_in(cluster)) if watch.owned else watch.mapped(item)
            for key in keys:
                if key.cluster is None and cluster is not None:
                    key = dataclasses.replace(key, cluster=cluster)
                self.queue_for(key).add(key, low_priority=low_priority)
        except Exception:
            self._log.exception("cannot map a change to keys", watching=str(watch.resource))

"""The informers through which a quota sees the cluster."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from kcache.errors import SyncTimeoutError
from kcache.informers.informer import Informer
from kcache.informers.subscriptions import Event
from kcache.objects.documents import dig
from kcache.objects.labels import parse_label_selector
from kcache.objects.packing import key_of
from kcache.transport.quotas import OpenInformer
from kcache.util.tasks import Tasks

Listener = Callable[[Event[Any]], None]

# Seconds between looks while it starts. They cost no request.
_POLL = 0.1


class Observer:
    """Follows a quota's own resource and those that it counts, with one informer for each."""

    def __init__(
        self,
        open_informer: OpenInformer,
        resource: str | type,
        *,
        counting: Sequence[str | type],
        needs_status: bool,
        namespace: str | None,
        label_selector: str | None,
    ) -> None:
        scope = {"namespace": namespace, "label_selector": label_selector, "raw": True}
        self._selector = parse_label_selector(label_selector or "")
        self._own: Informer[Any] = open_informer(resource, metadata_only=not needs_status, **scope)
        self._counted: list[Informer[Any]] = [
            self._own if each == resource else open_informer(each, metadata_only=True, **scope)
            for each in counting
        ]
        self._informers = list(dict.fromkeys([self._own, *self._counted]))
        self.started = False
        """Whether the listeners have been told of the objects that existed at first."""

    def selects(self, document: Any) -> bool:
        return self._selector.matches(dig(document, "metadata", "labels"))

    def has(self, key: str) -> bool:
        return self._own.synced and key in self._own.by_key

    @property
    def failure(self) -> str | None:
        """What is wrong with a watch, if anything is."""
        for watch in (each for informer in self._informers for each in informer.statistics()):
            if watch.last_error and not (watch.watching and watch.fresh):
                return watch.last_error
            if watch.synced and not watch.fresh:
                return f"the cache of {watch.resource} is stale"
        return None

    async def start(self, tasks: Tasks, on_own: Listener, on_counted: Listener) -> None:
        """Wait for the informers to sync, however long, and have their events passed on."""
        while not all(informer.synced for informer in self._informers):  # noqa: ASYNC110
            await asyncio.sleep(_POLL)
        # One resource may have been named twice, in different spellings.
        counted = {str(informer.resource) for informer in self._counted}
        kept = {str(informer.resource): informer for informer in reversed(self._informers)}
        for informer in set(self._informers) - set(kept.values()):
            self._informers.remove(informer)
            await informer.close()
        untold = set(self._own.by_key)
        own: list[Listener] = [on_own, lambda event: untold.discard(key_in(event))]
        for name, informer in kept.items():
            listeners = own * (informer is self._own) + [on_counted] * (name in counted)
            tasks.spawn(_pass_on(informer, listeners), f"quota on {name}")
        while any(map(self.has, untold)):  # noqa: ASYNC110
            await asyncio.sleep(_POLL)
        self.started = True

    async def check_allowed(self, timeout: float) -> None:
        """Raise the error of a first list that is refused, as for lack of rights."""
        for informer in self._informers:
            with contextlib.suppress(SyncTimeoutError):
                await informer.wait_synced(timeout)


def key_in(event: Event[Any]) -> str:
    return key_of(event.name, event.namespace)


async def _pass_on(informer: Informer[Any], listeners: list[Listener]) -> None:
    async with informer.events() as events:
        async for event in events:
            for listener in listeners:
                listener(event)

"""The caches that `cache=[...]` asks for. Reads that they cover wait for their first sync."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence

from kcache.client.options import Cached
from kcache.informers.cache import Cache
from kcache.informers.holding import Holding
from kcache.informers.registry import Registry
from kcache.objects.fields import selectable_fields
from kcache.objects.paths import Target
from kcache.objects.queries import Query
from kcache.objects.resources import Resource, version_and_kind


class Explicit:
    def __init__(self, registry: Registry, entries: Sequence[Cached]) -> None:
        self.caches: set[Cache] = set()
        self.unresolved: list[Holding] = []
        self._discovery = registry.discovery
        for entry in entries:
            holding = Holding(registry, entry.resource, entry._scopes, prepare=self._prepare)
            holding.on_resolved.append(functools.partial(self._resolved, holding))
            self.unresolved.append(holding)

    async def wait_resolved(self, target: Target, query: Query, timeout: float) -> None:
        """Wait for discovery to say what the entries that may cover a read stand for."""
        deadline = time.monotonic() + timeout
        for holding in list(self.unresolved):
            if not any(may_answer(scope, target, query) for scope in holding.scopes):
                continue
            if isinstance(holding.wanted, str) and not holding.attempts.count:
                # It could be a short name for anything, but its failure is not this read's.
                await holding.wait_first_attempt(deadline - time.monotonic())
            if not holding.caches and _names(holding, target):
                await holding.wait_resolved(deadline - time.monotonic())

    async def _prepare(self, resource: Resource) -> None:
        """Some fields can be selected only on newer servers. Ask now, so that no read has to."""
        fields = selectable_fields(resource.group, resource.plural)
        if any(field.since for field in fields.values()):
            await self._discovery._server_minor()

    def _resolved(self, holding: Holding) -> None:
        self.unresolved.remove(holding)
        self.caches.update(holding.caches)


def may_answer(scope: Query, target: Target, query: Query) -> bool:
    """A get can be answered by a filtered cache too, if that turns out to hold the object."""
    if target.name is None:
        return scope.covers(query)
    in_namespace = scope.namespace in (None, target.namespace)
    return in_namespace and scope.required("metadata.name") in (None, target.name)


def _names(holding: Holding, target: Target) -> bool:
    """Whether an entry that discovery has not explained is plainly about a URL's resource."""
    if (resource := holding.resource) is not None:
        return (resource.group, resource.version, resource.plural) == target[:3]
    if isinstance(holding.wanted, type):
        version, word = version_and_kind(holding.wanted)
        fits = version == target.version
    else:
        word, _, group = holding.wanted.partition(".")
        fits = group in ("", target.group, f"{target.version}.{target.group}")
    word = word.lower()
    return fits and target.plural in (word, f"{word}s", f"{word}es", f"{word[:-1]}ies")

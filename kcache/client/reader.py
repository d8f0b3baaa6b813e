"""Answers a read from a cache where that is exact, and else says why it must go to the server."""

from __future__ import annotations

import time

from kcache.client.answers import Answer, Found, Listed, Missing
from kcache.client.automatic import Automatic
from kcache.client.explicit import Explicit, may_answer
from kcache.client.reads import Read, Reason
from kcache.informers.gate import Gate
from kcache.informers.registry import Registry
from kcache.objects.packing import key_of
from kcache.objects.paths import Target
from kcache.objects.queries import Query


class Reader:
    def __init__(
        self,
        registry: Registry,
        explicit: Explicit,
        automatic: Automatic | None,
        *,
        trust_misses: bool,
    ) -> None:
        self._registry = registry
        self._explicit = explicit
        self._automatic = automatic
        self._trust_misses = trust_misses

    async def answer(self, read: Read, timeout: float) -> Answer | Reason:
        target, query = read.target, read.query
        if read.obstacle is not None or query is None:
            return read.obstacle or "selector"
        deadline = time.monotonic() + min(timeout, self._registry.sync_timeout)
        if self._explicit.unresolved:
            await self._explicit.wait_resolved(target, query, deadline - time.monotonic())
        gates = self._candidates(target, query)
        if not gates:
            return self._automatic.why_not_cached(read) if self._automatic else "not_cached"
        if query.fields and target.name is None:
            gates = [gate for gate in gates if await self._can_select(gate, query)]
            if not gates:
                return "selector"
        if not any(gate.cache.fresh for gate in gates):
            await self._wait_for_first_sync(gates, deadline)
        reason: Reason = "syncing"
        # Those that need no wait first.
        for gate in sorted(gates, key=lambda gate: not gate.is_open(query)):
            outcome = await self._try(gate, read, query, deadline)
            if not isinstance(outcome, str):
                self._tell_others(gate, target, query, outcome)
                return outcome
            if outcome in ("miss", "behind", "paging"):
                return outcome
            reason = outcome if outcome != "syncing" or gate is gates[0] else reason
        return reason

    def _candidates(self, target: Target, query: Query) -> list[Gate]:
        """The caches that the options let answer, and whose scope may hold the answer."""
        automatic = self._automatic
        any_cache = automatic is not None and automatic.allows(target)
        gates = []
        for gate in self._registry.whole(target.group, target.plural, target.namespace):
            cache, source = gate.cache, gate.cache.source
            # The server has no path for a pod outside a namespace, or for a node inside one.
            if source.resource.namespaced:
                addressed = target.namespace is not None or target.name is None
            else:
                addressed = target.namespace is None
            if (
                addressed
                and source.resource.version == target.version
                and (any_cache or cache in self._explicit.caches)
                and may_answer(source.scope, target, query)
            ):
                cache.keep_running()
                gates.append(gate)
        return gates

    async def _can_select(self, gate: Gate, query: Query) -> bool:
        """Whether kcache knows the fields, and the server would accept them."""
        known = gate.cache.intake.packer.fields
        for requirement in query.within(gate.cache.source.scope).fields.requirements:
            field = known.get(requirement.key)
            if field is None:
                return False
            if field.since and (await self._registry.discovery._server_minor() or 0) < field.since:
                return False
        return True

    async def _wait_for_first_sync(self, gates: list[Gate], deadline: float) -> None:
        for gate in gates:
            if gate.cache in self._explicit.caches and not gate.cache.synced:
                await gate.cache.wait_synced(max(deadline - time.monotonic(), 0))
                return

    async def _try(self, gate: Gate, read: Read, query: Query, deadline: float) -> Answer | Reason:
        cache, name = gate.cache, read.target.name
        key = key_of(name or "", read.target.namespace)
        covered = name is None or cache.source.scope.covers(query)
        if not covered and key not in cache.store.objects:
            return "not_cached"
        if self._automatic is not None:
            self._automatic.note_use(read.target, cache)
        if not cache.synced:
            return "syncing"
        if (
            cache.fresh
            and not gate.is_open(query)
            and not await gate.wait(query, deadline - time.monotonic())
        ):
            return "behind"
        if not cache.fresh:
            return "stale"
        if name is None:
            items = cache.store.select(query.within(cache.source.scope))
            # At exactly `limit`, whether the server adds a token depends on what else it stores.
            return "paging" if 0 < read.limit <= len(items) else Listed(cache, items, cache.version)
        if (packed := cache.store.objects.get(key)) is not None:
            return Found(cache, packed)
        return Missing(cache.source.resource, name) if covered and self._trust_misses else "miss"

    def _tell_others(self, gate: Gate, target: Target, query: Query, answer: Answer) -> None:
        """Overlapping caches run at their own pace, and none may later show an older state."""
        position = gate.cache.fences.position
        for other in self._registry.whole(target.group, target.plural, target.namespace):
            fences = other.cache.fences
            if other is gate or 0 < position <= fences.position:
                continue
            if isinstance(answer, Found):
                fences.saw(answer.packed)
            elif isinstance(answer, Listed):
                fences.saw_list(query, answer.items, position or None)
            else:
                fences.saw_absent(key_of(answer.name, target.namespace), position or None)

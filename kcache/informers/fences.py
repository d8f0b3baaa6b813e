"""What the client has learned past a cache, which the cache must reflect before it is read.

Every write and every live read leaves fences. A fence falls for good when the cache's position
reaches its version, or when a list that began after it is swapped in. Many have no version, or
one that a quiet or filtered watch never reaches; those are judged on content, by their claim.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from kcache.informers.claims import AtVersion, Claim, Outside, Reached, Unknown
from kcache.informers.store import Store
from kcache.objects.packing import Header, Packed
from kcache.objects.queries import Query
from kcache.objects.versions import ordinal

tick = itertools.count(1).__next__
"""Orders requests, replies and lists within the process."""

# A watch that has stayed fresh for this long is taken to have passed whatever came before.
LIFETIME = 300.0
MOST_KEYS = 20_000
_MOST_PER_KEY = 8
_MOST_HORIZONS = 32
_CHANGED = Claim()


@dataclass(slots=True)
class _Fence:
    claim: Claim
    version: float
    """Infinite while none is known."""
    tick: int
    """When the client learned it. Only a list or request that began later knows better."""
    since: int
    """Reads that began after this wait for it. Before `tick` if it stands in for older fences."""
    made: float = field(default_factory=time.monotonic)
    seen: bool = False
    """For a claim about one UID: whether the cache has held that UID."""

    def agrees(self, held: Packed | None) -> bool:
        claim = self.claim
        if self.seen and isinstance(claim, Reached) and (held is None or held.uid != claim.uid):
            return True
        return claim.agrees(held)


class Fences:
    def __init__(self, scope: Query, fields: Container[str], store: Store) -> None:
        self._scope = scope
        self._fields = fields
        self.store = store
        self.position = 0
        """The version that the store has reached; 0 if none that can be compared."""
        self._listed = 0
        self._fences: dict[str, list[_Fence]] = {}
        self._blocked: set[str] = set()
        """Includes every key whose fences disagree with the store."""
        self._horizons: dict[Query, _Fence] = {}
        """Lists seen ahead of the cache: what they lacked must not turn up from the past."""
        self._blankets: dict[str | None, _Fence] = {}
        """Namespaces in which anything may have changed."""

    def __bool__(self) -> bool:
        return bool(self._blocked or self._blankets)

    # What the client learns. `asked` is the tick at which a request was sent whose answer is
    # the server's latest state; that answer replaces what was known before.

    def saw(self, header: Header, asked: int = 0, *, in_scope: bool = False) -> None:
        scope, version = self._scope, ordinal(header.version)
        if scope.namespace not in (None, header.namespace):
            return
        claim: Claim = _CHANGED if version else AtVersion(header.version)
        if not in_scope and not scope.uses_only(self._fields):
            claim = Unknown()
        elif not in_scope and not scope.matches(header):
            claim = Outside(dated=version is not None)
        self.add(header.key, claim, version, asked)

    def saw_absent(self, key: str, version: int | None = None, asked: int = 0) -> None:
        self.add(key, Outside(dated=version is not None), version, asked)

    def saw_list(
        self,
        query: Query,
        items: Sequence[Header],
        version: int | None,
        asked: int = 0,
        *,
        whole: bool = True,
    ) -> None:
        """Take in the result of a query as of `version`; if not `whole`, one page of it."""
        if asked and version:
            self._date(version, asked)
        if version and version <= self.position:
            return
        in_scope = self._scope.covers(query)
        for header in items:
            self.saw(header, asked, in_scope=in_scope)
        local = query.within(self._scope)
        if not local.uses_only(self._fields):
            return
        suspects = {packed.key for packed in self.store.select(local)} | self._blocked
        for key in suspects - {header.key for header in items}:
            if not (whole or (items and items[0].key < key < items[-1].key)):
                continue
            namespace, _, name = key.rpartition("/")
            if query.covers(self._scope._replace(namespace=namespace or None).named(name)):
                self.saw_absent(key, version, asked)
            elif query.namespace in (None, namespace):
                self.add(key, Outside(local, dated=version is not None), version)
        if version and whole:
            self._add_horizon(local, version)

    def doubt_namespace(self, namespace: str | None) -> None:
        old = self._blankets.get(namespace)
        self._blankets[namespace] = self._successor([old] if old else [], Unknown(), math.inf)

    def add(
        self,
        key: str,
        claim: Claim,
        version: int | None = None,
        asked: int = 0,
        *,
        seen: bool = False,
    ) -> None:
        if version and version <= self.position and key not in self._fences:
            return
        until = version or math.inf
        kept: list[_Fence] = []
        replaced: list[_Fence] = []
        for old in self._fences.get(key, ()):
            same = old.claim == claim and claim != _CHANGED and bool(version)
            answered = old.tick < asked and old.claim != _CHANGED
            (replaced if answered or (same and old.version <= until) else kept).append(old)
        if len(kept) >= _MOST_PER_KEY:
            replaced.append(last := kept.pop())
            if not last.claim == claim == _CHANGED:
                claim = Unknown()
            until = max(until, last.version)
        new = self._successor(replaced, claim, until)
        new.seen = seen
        self._fences[key] = [*kept, new]
        self._review(key)
        if len(self._fences) > MOST_KEYS:
            self._shed()

    # What the cache does.

    def changed(self, key: str) -> None:
        """Call after the store and the position have taken a change to this key."""
        if self._horizons:
            self._check_horizons(key)
        if key in self._fences:
            self._review(key)

    def listed(self, store: Store, position: int, started: int, changed: Iterable[str]) -> None:
        self.store, self.position, self._listed = store, position, started
        self._blankets = {where: b for where, b in self._blankets.items() if b.tick > started}
        if self._horizons:
            for key in changed:
                self._check_horizons(key)
        for key in list(self._fences):
            self._review(key)

    def expire(self, fresh_since: float) -> None:
        """Forget the fences that no event is sure to settle, once the watch has had ample time."""
        cutoff = time.monotonic() - LIFETIME
        if fresh_since > cutoff:
            cutoff = -math.inf
        self._horizons = {q: h for q, h in self._horizons.items() if h.made > cutoff}
        for key in list(self._fences):
            self._review(key, cutoff)

    # What reads ask.

    def blanket(self, namespace: str | None, before: float = math.inf) -> bool:
        """Whether only a relist can make this namespace readable."""
        return any(
            blanket.since < before and (where is None or namespace in (None, where))
            for where, blanket in self._blankets.items()
        )

    def blocking(self, query: Query, before: float = math.inf) -> Iterator[tuple[str, bool]]:
        """Keys that the query could concern and that disagree, and whether each needs asking."""
        name = query.required("metadata.name")
        if name is not None and query.namespace is not None:
            keys = [key for key in [f"{query.namespace}/{name}"] if key in self._blocked]
        else:
            keys = list(self._blocked)
        for key in keys:
            namespace, _, own_name = key.rpartition("/")
            if query.namespace not in (None, namespace) or name not in (None, own_name):
                continue
            held = self.store.objects.get(key)
            claims = [fence.claim for fence in self._review(key) if fence.since < before]
            if claims:
                yield key, any(claim.needs_asking(held) for claim in claims)

    def _review(self, key: str, cutoff: float = -math.inf) -> list[_Fence]:
        """Drop the key's fallen fences, and return those that disagree with the store."""
        held = self.store.objects.get(key)
        kept, blocking = [], []
        for fence in self._fences.get(key, ()):
            if self._has_fallen(fence) or (fence.made < cutoff and fence.claim != _CHANGED):
                continue
            if isinstance(fence.claim, Reached) and held is not None:
                fence.seen |= held.uid == fence.claim.uid
            if not fence.agrees(held):
                blocking.append(fence)
            elif not self._must_keep(fence):
                continue
            kept.append(fence)
        if kept:
            self._fences[key] = kept
        else:
            self._fences.pop(key, None)
        (self._blocked.add if blocking else self._blocked.discard)(key)
        return blocking

    def _successor(self, replaced: Iterable[_Fence], claim: Claim, version: float) -> _Fence:
        """A new fence. Reads that wait for those it replaces now wait for this one."""
        now = tick()
        since = min((old.since for old in replaced if not self._has_fallen(old)), default=now)
        return _Fence(claim, version, now, since)

    def _has_fallen(self, fence: _Fence) -> bool:
        return fence.version <= self.position or fence.tick < self._listed

    def _must_keep(self, fence: _Fence) -> bool:
        # An object can leave a filtered watch and come back; from any other it goes only once.
        return fence.claim.lasting and (self._scope.is_filtered or not fence.seen)

    def _date(self, version: int, asked: int) -> None:
        """All that was known before a consistent list is no later than that list."""
        for key, fences in list(self._fences.items()):
            for fence in fences:
                if fence.tick < asked and math.isinf(fence.version):
                    fence.version = version
            if version <= self.position:
                self._review(key)

    def _add_horizon(self, query: Query, version: float) -> None:
        replaced = [self._horizons[query]] if query in self._horizons else []
        if len(self._horizons) >= _MOST_HORIZONS and not replaced:
            replaced, query, self._horizons = list(self._horizons.values()), Query(), {}
        version = max([version, *(old.version for old in replaced if not self._has_fallen(old))])
        self._horizons[query] = self._successor(replaced, Outside(query, dated=False), version)

    def _check_horizons(self, key: str) -> None:
        held = self.store.objects.get(key)
        version = ordinal(held and held.version) or 0
        fences = self._fences.get(key, ())
        was_listed = any(f.claim == _CHANGED and f.version >= version for f in fences)
        for query, horizon in list(self._horizons.items()):
            if self._has_fallen(horizon):
                del self._horizons[query]
            elif not was_listed and not horizon.agrees(held):
                fence = _Fence(horizon.claim, horizon.version, horizon.tick, horizon.since)
                self._fences.setdefault(key, []).append(fence)

    def _shed(self) -> None:
        """Keep memory bounded, at the price of a relist."""
        for key in list(self._fences):
            self._review(key)
        if len(self._fences) > MOST_KEYS // 2:
            self._fences, self._blocked, self._horizons = {}, set(), {}
            self._blankets[None] = _Fence(Unknown(), math.inf, tick(), since=0)

"""What the client has learned about objects, put as tests of what a cache holds.

The simple test is the version: a cache whose watch has reached it reflects everything up to it.
But many replies have no usable version, and a quiet or filtered watch may never reach one that
belongs to an object outside its scope. So each kind of expectation also has a test of content.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from kcache.objects.key_ranges import AFTER_ANY_KEY, KeyRange
from kcache.objects.packing import Header, Packed, split_key
from kcache.objects.queries import Query
from kcache.objects.versions import ordinal

_ANYTHING = Query()
_NODE = "spec.nodeName"


class Verdict(enum.IntEnum):
    """Whether a cache meets an expectation, and if not, what will help. Higher is worse."""

    MET = 0
    BEHIND = 1
    """The watch is sure to bring the change."""
    MAY_ARRIVE = 2
    """The watch may bring an event that settles it. If none comes soon, ask the server."""
    MUST_ASK = 3
    """No event can settle it. Ask the server."""


class CacheContent(Protocol):
    """What this package may see of a cache."""

    @property
    def scope(self) -> Query: ...

    @property
    def position(self) -> int:
        """The resourceVersion that the watch has reached; 0 if versions have no order."""

    def get(self, key: str) -> Packed | None: ...

    def select(self, query: Query, *, keys: KeyRange) -> list[Packed]: ...

    def can_judge(self, query: Query) -> bool:
        """Whether its objects' headers are enough to tell which of them match."""


@dataclass(slots=True, eq=False, kw_only=True)
class Observation:
    """Something that the client learned about a resource."""

    namespace: str | None
    learned: float
    """When the reply came. A cache that is known to be current as of a later time reflects it."""
    sent: float = -math.inf
    """When the request was sent, if the reply showed the server's latest state."""
    version: int | None = None
    """The resourceVersion as of which it was true, if the reply said."""
    met_at_version: float = math.inf
    """A cache at this position reflects it. Without `version`, a later list supplies one."""
    sequence: int = 0
    """Its place in the log, counted by the client. It has no relation to a resourceVersion."""

    def __post_init__(self) -> None:
        self.met_at_version = self.version or self.met_at_version

    def is_later_than(self, other: Observation) -> bool:
        """Whether this is sure to describe the same state as `other`, or a later one."""
        return other.learned < self.sent or other.met_at_version <= (self.version or 0)


@dataclass(slots=True, eq=False, kw_only=True)
class Doubt(Observation):
    """Any object in the namespace may have changed, so no expectation can name one.

    A create with `generateName` whose reply is lost gives one. A later list resolves it.
    """


@dataclass(slots=True, eq=False, kw_only=True)
class Expectation(Observation):
    """An observation of one object."""

    key: str
    blocks_from: int = 0
    """Its sequence, or that of the earliest expectation which it has replaced in the log."""

    def check(self, cache: CacheContent) -> Verdict:
        """Judge by content a cache that has not reached `met_at_version`."""
        raise NotImplementedError

    def is_conclusive(self, scope: Query) -> bool:
        """Whether it says exactly what a cache of this scope should hold under the key."""
        return False


@dataclass(slots=True, eq=False, kw_only=True)
class Changed(Expectation):
    """The object changed, or may have, and the client has not seen how."""

    def check(self, cache: CacheContent) -> Verdict:
        scope = cache.scope
        if scope.excludes("metadata.name", split_key(self.key)[1]):
            return Verdict.MET
        # A filtered watch is sure to bring an event only for an object that its cache holds.
        is_watched = not scope.is_filtered or cache.get(self.key) is not None
        return Verdict.BEHIND if is_watched and self.version is not None else Verdict.MUST_ASK


@dataclass(slots=True, eq=False, kw_only=True)
class Departed(Changed):
    """A list lacks an object that had matched it, and which may now belong in another cache."""

    last_seen: int
    """The version at which it matched."""

    def check(self, cache: CacheContent) -> Verdict:
        held = cache.get(self.key)
        if held is not None and (ordinal(held.version) or 0) >= self.last_seen:
            return Verdict.MET
        return Verdict.MUST_ASK if cache.scope.selects_by_state else Verdict.MET


@dataclass(slots=True, eq=False, kw_only=True)
class Present(Expectation):
    """The object was shown in this state."""

    header: Header
    matched: Query = _ANYTHING
    """What the server found it to match. That can involve fields which the header lacks."""

    def check(self, cache: CacheContent) -> Verdict:
        belongs, held = self._belongs_in(cache.scope), cache.get(self.key)
        if belongs is None:
            return Verdict.MUST_ASK
        expected = self.header.version if belongs else None
        if (held.version if held else None) == expected:
            return Verdict.MET
        return Verdict.BEHIND if self.version else Verdict.MAY_ARRIVE

    def is_conclusive(self, scope: Query) -> bool:
        return self._belongs_in(scope) is not None

    def _belongs_in(self, scope: Query) -> bool | None:
        """None if the scope selects by a field that the reply did not show."""
        unproven = scope.within(self.matched)
        return unproven.matches(self.header) if unproven.can_judge(self.header) else None


@dataclass(slots=True, eq=False, kw_only=True)
class Absent(Expectation):
    """No object of this name matched `query`. By default, none existed."""

    query: Query = _ANYTHING

    def check(self, cache: CacheContent) -> Verdict:
        held = cache.get(self.key)
        if held is None or not self.query.within(cache.scope).matches(held):
            return Verdict.MET
        # Without a version, what the cache holds could as well have been created afterwards.
        return Verdict.BEHIND if self.version else Verdict.MUST_ASK

    def is_conclusive(self, scope: Query) -> bool:
        return self.query.covers(scope.of_key(self.key))


@dataclass(slots=True, eq=False, kw_only=True)
class Deleted(Expectation):
    """The object with this UID is gone. The reply to a delete has no version to wait for."""

    uid: str | None
    may_linger: Callable[[Packed], bool] | None = None
    """For a delete that may have been graceful: whether an object shows that it was."""

    def check(self, cache: CacheContent) -> Verdict:
        held = cache.get(self.key)
        if held is None:
            # One that lingers may have left the selector before the delete, and then returned.
            may_return = self.may_linger is not None and cache.scope.selects_by_state
            return Verdict.MUST_ASK if may_return else Verdict.MET
        if held.uid != self.uid:
            return Verdict.MUST_ASK  # An earlier object of that name, or a later one.
        return Verdict.MET if self.may_linger and self.may_linger(held) else Verdict.BEHIND


@dataclass(slots=True, eq=False, kw_only=True)
class Transition(Expectation):
    """A pod was bound or evicted. The reply shows neither the pod nor a version.

    It is met when the pod that the cache held as the request was sent has made that very change.
    Anything else, such as a pod that was like that already, may be another pod of the same name.
    """

    before: Mapping[CacheContent, Packed]
    """The pod as each cache had it when the request was sent."""
    uid: str | None
    """From the request's precondition, if it had one."""
    is_done: Callable[[Packed], bool]
    """Whether a pod shows the change: it is on that node, or terminating."""
    node: str | None
    """The node of a binding; None for an eviction."""

    def check(self, cache: CacheContent) -> Verdict:
        before, held = self.before.get(cache), cache.get(self.key)
        if held is not None and held.uid == self.uid and self.is_done(held):
            return Verdict.MET
        if before is None or self.is_done(before) or self.uid not in (None, before.uid):
            return Verdict.MUST_ASK
        if held is None:
            return Verdict.MET if self._explains_absence(cache.scope) else Verdict.MUST_ASK
        return Verdict.MET if held.uid == before.uid and self.is_done(held) else Verdict.MAY_ARRIVE

    def _explains_absence(self, scope: Query) -> bool:
        """Whether a pod that has vanished from a cache can stay missing after this change."""
        if self.node is not None and scope.excludes(_NODE, self.node):
            return True
        # A pod's node is set once. By any other selector, it may have left and then returned.
        if scope.without(_NODE).selects_by_state:
            return False
        # A binding removes no pod, so the one that vanished may be an earlier one of that name.
        return self.node is None or self.uid is not None


@dataclass(slots=True, eq=False, kw_only=True)
class Listed(Observation):
    """The result of a list, or one page of it: these objects matched, and no others."""

    query: Query
    items: Iterable[Header]
    """In the server's order. Read once."""
    is_first_page: bool = True
    is_last_page: bool = True
    after: str | None = None
    """The last key of the pages before this one, if that is known."""
    by_namespace: dict[str | None, dict[str, Header]] = field(init=False)
    size: int = field(init=False)
    _span: tuple[str, str] = field(init=False)

    def __post_init__(self) -> None:
        Observation.__post_init__(self)
        items, self.items, self.by_namespace = list(self.items), (), {}
        for item in items:
            self.by_namespace.setdefault(item.namespace or None, {})[item.key] = item
        self.size = len(items)
        self._span = (items[0].key, items[-1].key) if items else (AFTER_ANY_KEY, "")

    @property
    def is_complete(self) -> bool:
        return self.is_first_page and self.is_last_page

    @property
    def last_key(self) -> str:
        return self._span[1]

    @property
    def keys(self) -> KeyRange:
        """The keys that would be on this page if their objects matched."""
        first, last = self._span
        if self.after is not None:
            first = f"{self.after}\0"  # The lowest text that sorts after it.
        return KeyRange(
            "" if self.is_first_page else first, AFTER_ANY_KEY if self.is_last_page else last
        )

    def lacks(self, key: str) -> bool:
        """Whether the object is not on this page, and would be if it matched."""
        return key not in self.by_namespace.get(split_key(key)[0], ()) and self.keys.includes(key)

    def about(self, key: str) -> Expectation | None:
        """What the list says of one object; None if the key belongs to another page."""
        namespace = split_key(key)[0]
        expectation: Expectation
        if (item := self.by_namespace.get(namespace, {}).get(key)) is not None:
            expectation = present(item, self.learned, self.sent, self.query)
        elif self.lacks(key):
            expectation = Absent(
                key=key,
                namespace=namespace,
                query=self.query,
                learned=self.learned,
                sent=self.sent,
                version=self.version,
            )
        else:
            return None
        expectation.sequence = expectation.blocks_from = self.sequence
        return expectation


def present(
    header: Header, learned: float, sent: float = -math.inf, matched: Query = _ANYTHING
) -> Present:
    return Present(
        key=header.key,
        namespace=header.namespace or None,
        version=ordinal(header.version),
        learned=learned,
        sent=sent,
        header=header,
        matched=matched,
    )

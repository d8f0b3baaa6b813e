"""What a run writes down: the server's change log, and all that the program asked and saw."""

from __future__ import annotations

import bisect
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

NAMESPACES = ("east", "west")
NODES = ("n1", "n2")
# The checker evaluates selectors by this table, so that it shares no code with what it checks.
COLORS = {
    None: {"red", "green", "blue"},
    "color": {"red", "green", "blue"},
    "color=red": {"red"},
    "color=blue": {"blue"},
    "color in (green,red)": {"green", "red"},
    "color,color!=blue": {"green", "red"},
}


def new_tag():
    """Marks a write. It is the time, so the log also says when a change cannot yet have been."""
    return repr(time.monotonic())


class Key(NamedTuple):
    namespace: str
    name: str

    def __str__(self):
        return f"{self.namespace}/{self.name}"


class State(NamedTuple):
    """One version of an object. An object that does not exist has the state None."""

    key: Key
    version: int
    uid: str = ""
    color: str = "red"
    node: str | None = None
    tags: tuple[str, ...] = ()
    finalizers: bool = False
    grace: int | None = None
    """The seconds that a deletion has given it; None before any."""

    @classmethod
    def of(cls, document):
        metadata = document["metadata"]
        tags = metadata["annotations"]["tag"], document.get("status", {}).get("message")
        return cls(
            Key(metadata["namespace"], metadata["name"]),
            int(metadata["resourceVersion"]),
            metadata["uid"],
            metadata["labels"]["color"],
            document.get("spec", {}).get("nodeName"),
            tuple(filter(None, tags)),
            bool(metadata.get("finalizers")),
            metadata.get("deletionGracePeriodSeconds"),
        )

    @property
    def written(self):
        return max(map(float, self.tags), default=0)

    def __str__(self):
        words = [f"v{self.version}", f"uid {self.uid[:4]}", self.color]
        words += [f"on {self.node}"] * bool(self.node) + ["with a finalizer"] * self.finalizers
        return ", ".join(words + [f"grace {self.grace}"] * (self.grace is not None))


class Query(NamedTuple):
    """The objects that a list, watch or informer is about."""

    namespace: str | None = None
    labels: str | None = None
    name: str | None = None
    node: str | None = None

    @property
    def fields(self):
        terms = {"metadata.name": self.name, "spec.nodeName": self.node}
        return ",".join(f"{path}={value}" for path, value in terms.items() if value) or None

    def view(self, state):
        """The state if it is selected, or else None."""
        selected = (
            state
            and self.namespace in (None, state.key.namespace)
            and self.name in (None, state.key.name)
            and self.node in (None, state.node)
            and state.color in COLORS[self.labels]
        )
        return state if selected else None

    def __str__(self):
        return " ".join(filter(None, [self.namespace or "everywhere", self.labels, self.fields]))


class Event(NamedTuple):
    type: str
    version: int
    state: State | None = None
    """None in a bookmark."""

    def __str__(self):
        return f"{self.type} {self.state.key} {self.state}" if self.state else f"v{self.version}"


class Change(NamedTuple):
    version: int
    key: Key
    before: State | None
    after: State | None
    not_before: float
    not_after: float
    """It was committed between these two times."""


class ChangeLog:
    """The truth: every change that the server made, in its order."""

    def __init__(self, version, states):
        self.first_version = version
        self.changes: list[Change] = []
        self._initial = {state.key: state for state in states}
        self._by_key = defaultdict(list, {key: [] for key in self._initial})

    @property
    def keys(self):
        return list(self._by_key)

    @property
    def last_version(self):
        return self.changes[-1].version if self.changes else self.first_version

    def append(self, version, key, state, seen):
        earlier = self.changes[-1].not_before if self.changes else 0
        not_before = max(earlier, state.written if state else 0)
        change = Change(version, key, self.state(key, version), state, not_before, seen)
        self.changes.append(change)
        self._by_key[key].append(change)

    def state(self, key, version):
        changes = self._by_key.get(key, [])
        count = _count_up_to(version, changes)
        return changes[count - 1].after if count else self._initial.get(key)

    def states(self, key, first, last):
        """Each state that an object had between two versions, with the version that began it."""
        changes = self._by_key.get(key, [])
        begin, end = _count_up_to(first, changes), _count_up_to(last, changes)
        if not begin:
            yield self.first_version, self._initial.get(key)
        for place in range(max(begin - 1, 0), end):
            yield changes[place].version, changes[place].after

    def snapshot(self, query, version):
        """What a list at that version holds."""
        states = (query.view(self.state(key, version)) for key in sorted(self._by_key, key=str))
        return [state for state in states if state]

    def stream(self, query, version):
        """What a watch from that version is sent."""
        for change in itertools.islice(self.changes, _count_up_to(version, self.changes), None):
            before, after = query.view(change.before), query.view(change.after)
            if after:
                yield Event("MODIFIED" if before else "ADDED", change.version, after)
            elif before:
                yield Event("DELETED", change.version, before._replace(version=change.version))

    def versions(self, first, last):
        begin, end = _count_up_to(first, self.changes), _count_up_to(last, self.changes)
        return [first, *(change.version for change in self.changes[begin:end])]

    def certain_by(self, moment):
        """The last version that had certainly been committed at that time."""
        return self._version(bisect.bisect(self.changes, moment, key=lambda c: c.not_after))

    def possible_by(self, moment):
        """The last version that may have been."""
        return self._version(bisect.bisect(self.changes, moment, key=lambda c: c.not_before))

    def _version(self, count):
        return self.changes[count - 1].version if count else self.first_version


def _count_up_to(version, changes):
    return bisect.bisect(changes, version, key=lambda change: change.version)


@dataclass(eq=False, kw_only=True)
class Call:
    """A call of the program that told it something about objects."""

    verb: str
    subject: Key | Query
    start: float
    end: float
    outcome: str = ""
    fits: Callable[[Key, State | None], bool]
    """Whether an object's having that state would explain the outcome."""
    keys: Iterable[Key] | None = None
    """The objects that it told about; None for all."""
    latest: bool = False
    """Whether the server itself answered, as it does for writes and under `kcache.live()`."""
    doubtful: bool = False
    """A write with no reply, which counts only if the log shows that it took effect."""
    abandoned: bool = False
    """A doubtful write that was given up, and so might take effect only afterwards."""
    version: int | None = None
    items: list[State] | None = None
    """With `version`, the answer to a list."""
    not_older_than: int | None = None
    """The version that a list asked for. The server then promises no more than that."""

    def shows(self, state):
        """Whether the program got the object in this very state."""
        return state is not None and (self.outcome == str(state) or state in (self.items or ()))

    def lacks(self, key):
        """Whether it is about a collection, and would be explained if the object did not exist."""
        return self.keys is None and self.fits(key, None)


@dataclass(eq=False, kw_only=True)
class Watch:
    """One `Watch().stream(...)` of the program."""

    query: Query
    version: int | None
    """None for the latest state and 0 for any, both sent as ADDED events first."""
    start: float
    end: float = 0
    events: list[Event] = field(default_factory=list)
    arrivals: list[float] = field(default_factory=list)
    """When the program got each event."""

    def as_calls(self):
        """What each event told the program."""
        for event, arrival in zip(self.events, self.arrivals, strict=True):
            if event.state:
                shown = None if event.type == "DELETED" else event.state
                yield Call(
                    verb="watch",
                    subject=self.query,
                    start=arrival,
                    end=arrival,
                    outcome=str(event),
                    fits=lambda _, state, shown=shown: self.query.view(state) == shown,
                    keys=[event.state.key],
                    version=event.version,
                )


@dataclass(kw_only=True)
class History:
    log: ChangeLog
    max_staleness: float
    start: float = field(default_factory=time.monotonic)
    calls: list[Call] = field(default_factory=list)
    watches: list[Watch] = field(default_factory=list)
    handled: dict[Query, list[Event]] = field(default_factory=dict)
    """What an informer's handler was called with."""

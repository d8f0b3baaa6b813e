"""The ways to name a resource, and which resource a name means. No I/O."""

from __future__ import annotations

import difflib
import functools
import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from kubernetes_asyncio import client

from kcache.discovery.documents import Entry, GroupVersion
from kcache.objects.resources import Resource, model_for, stock_model, version_and_kind

# Two DNS names and a version fit; anything longer is a mistake, and slow to find neighbours for.
_MAX_NAME_LENGTH = 600
_LISTED_NAMES = 10
_COMPARED_WORDS = 50

CORE, BUILT_IN, CUSTOM = range(3)


@dataclass(frozen=True, slots=True)
class Query:
    """A name taken apart. `word` is a kind, plural, singular or short name in lower case."""

    text: str
    word: str
    places: tuple[tuple[str, str | None], ...] = ()
    """The groups, each perhaps with a version, that the name may mean; none for any."""
    model: type | None = None
    exact: bool = False
    """Whether `word` is a plural as a URL has it, so that no other spelling will do."""

    @property
    def is_bare(self) -> bool:
        return not self.places and self.model is None

    def concerns(self, served: GroupVersion) -> bool:
        if self.model is not None:
            version, kind = version_and_kind(self.model)
            return (
                served.version == version and model_for(served.group, version, kind) is self.model
            )
        return not self.places or any(
            version in (None, served.version) and self._means(group, served)
            for group, version in self.places
        )

    def _means(self, group: str, served: GroupVersion) -> bool:
        # kubectl completes any group. Here a CRD not yet installed must not match a longer name.
        return group == served.group or (
            not self.exact and served.group.startswith(f"{group}.") and tier(served) == BUILT_IN
        )


@dataclass(frozen=True, slots=True)
class Match:
    served: GroupVersion
    entry: Entry
    is_short: bool = False

    @property
    def resource(self) -> Resource:
        entry = self.entry
        return Resource(
            group=self.served.group,
            version=self.served.version,
            plural=entry.name,
            kind=entry.kind,
            namespaced=entry.namespaced,
            verbs=frozenset(entry.verbs),
            # Servers before 1.27 leave it empty for built-in kinds.
            singular=entry.singular_name or entry.kind.lower(),
            short_names=entry.short_names,
            categories=entry.categories,
        )


def parse(name: str | type, api_version: str | None = None) -> Query:
    if isinstance(name, type):
        if api_version is not None:
            raise TypeError(f"{name.__name__} has its own version, so api_version cannot be given")
        model = stock_model(name)
        return Query(model.__name__, version_and_kind(model)[1].lower(), model=model)
    if not isinstance(name, str) or not isinstance(api_version, str | None):
        wrong = api_version if isinstance(name, str) else name
        raise TypeError(
            "name a resource by a model class such as V1Pod, or by a string such as"
            f" 'widgets.example.com', not by a value of type {type(wrong).__name__}"
        )
    text = name if api_version is None else f"{api_version}/{name}"
    if len(text) > _MAX_NAME_LENGTH:
        raise ValueError(f"a resource's name has at most {_MAX_NAME_LENGTH} characters")
    if "/" in text:
        place, _, word = text.lower().rpartition("/")
        group, slash, version = place.rpartition("/")
        return Query(text, word, ((group, version),) if slash else (("", place), (place, None)))
    word, dot, rest = text.lower().partition(".")
    if not dot:
        return Query(text, word)
    version, _, group = rest.partition(".")
    return Query(text, word, ((group, version), (rest, None)))


def tier(served: GroupVersion) -> int:
    """Lower tiers win a shared name, so installing a CRD never changes what `pods` means."""
    return _tier(served.group, served.version)


@functools.lru_cache(maxsize=4096)
def _tier(group: str, version: str) -> int:
    if not group:
        return CORE
    if "." in group and not group.endswith(".k8s.io"):
        return CUSTOM
    # CRDs and extension servers use `.k8s.io` too, but have no generated API class.
    prefix = "".join(word.title() for word in group.removesuffix(".k8s.io").split("."))
    return BUILT_IN if hasattr(client, f"{prefix}Api") else CUSTOM


def best_matches(query: Query, versions: Iterable[GroupVersion]) -> list[Match]:
    """The resources with the best claim to a name, each in its most preferred version."""
    found = []
    for served, entry in _entries(filter(query.concerns, versions)):
        if query.exact:
            fits = query.word == entry.name
        elif query.model is not None:
            fits = query.word == entry.kind.lower()
        else:
            fits = query.word in (entry.name, entry.singular_name or entry.name, entry.kind.lower())
        if fits:
            found.append(Match(served, entry))
        elif query.word in entry.short_names and not query.exact and query.model is None:
            found.append(Match(served, entry, is_short=True))

    def claim(match: Match) -> tuple[bool, int, bool]:
        # `plural.group` is what errors suggest, so it must never be ambiguous itself.
        is_full_name = bool(query.places) and match.entry.name == query.word
        return match.is_short, tier(match.served), not is_full_name

    best = min(map(claim, found), default=None)
    return _preferred(match for match in found if claim(match) == best)


def everything(versions: Iterable[GroupVersion], category: str | None = None) -> list[Resource]:
    """Each available resource once, in its most preferred version."""
    current = (served for served in versions if served.state == "current")
    members = (
        Match(served, entry)
        for served, entry in _entries(current)
        if category is None or category.lower() in map(str.lower, entry.categories)
    )
    return [match.resource for match in _preferred(members)]


def neighbours(query: Query, versions: Sequence[GroupVersion]) -> list[str]:
    """Full names of the resources that a misspelt or misplaced name may have meant."""
    owners: dict[str, list[tuple[GroupVersion, Entry]]] = {}
    for served, entry in _entries(versions):
        for word in (entry.name, entry.kind.lower(), *entry.short_names):
            if abs(len(word) - len(query.word)) <= 2:
                owners.setdefault(word, []).append((served, entry))
    if query.word in owners:
        found = [f"{e.name}.{served.version}.{served.group}" for served, e in owners[query.word]]
    else:
        # difflib would hold up the event loop, so it sees only the words with the same letters.
        letters = set(query.word)
        alike = heapq.nsmallest(
            _COMPARED_WORDS, owners, key=lambda word: len(letters.symmetric_difference(word))
        )
        close = difflib.get_close_matches(query.word, alike, cutoff=0.75)
        found = [f"{e.name}.{served.group}" for word in close for served, e in owners[word]]
    return list(dict.fromkeys(name.removesuffix(".") for name in found))


def listed(names: Sequence[object]) -> str:
    more = len(names) - _LISTED_NAMES
    return ", ".join(map(str, names[:_LISTED_NAMES])) + (f" and {more} more" if more > 0 else "")


def _entries(versions: Iterable[GroupVersion]) -> Iterator[tuple[GroupVersion, Entry]]:
    for served in versions:
        yield from ((served, each) for each in served.entries if each.kind and "/" not in each.name)


def _preferred(matches: Iterable[Match]) -> list[Match]:
    chosen: dict[tuple[str, str], Match] = {}
    for match in matches:
        key = match.served.group, match.entry.name
        earlier = chosen.setdefault(key, match)
        if earlier.served.state != "current" and match.served.state == "current":
            chosen[key] = match
    return list(chosen.values())

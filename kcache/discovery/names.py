"""The ways to name a resource, and which resource a name means. No I/O."""

from __future__ import annotations

import difflib
import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from kcache.discovery.documents import Entry, GroupVersion
from kcache.objects.resources import (
    Resource,
    custom_name,
    generated_name,
    is_built_in,
    model_names,
    version_and_kind,
)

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
    model: tuple[str, str] | None = None
    """If a model class was given, its version and kind. `text` is then the class's name."""
    exact: bool = False
    """Whether `word` is a plural as a URL has it, so that no other spelling will do."""

    @property
    def is_bare(self) -> bool:
        return not self.places and self.model is None

    def concerns(self, served: GroupVersion) -> bool:
        if self.model is not None:
            version, kind = self.model
            is_of_group = self.text in model_names(served.group, version, kind)
            return served.version == version and is_of_group
        return not self.places or any(
            version in (None, served.version) and self._means(group, served)
            for group, version in self.places
        )

    def _means(self, group: str, served: GroupVersion) -> bool:
        # kubectl lets any group be shortened. Only built-in ones may be here, or the name of a CRD
        # that is not installed yet could match another CRD with a longer group.
        return group == served.group or (
            not self.exact and served.group.startswith(f"{group}.") and tier(served) == BUILT_IN
        )


@dataclass(frozen=True, slots=True)
class Match:
    """A resource that a name fits."""

    served: GroupVersion
    entry: Entry
    is_short: bool = False

    @property
    def resource(self) -> Resource:
        entry = self.entry
        prefix, names = f"{entry.name}/", (each.name for each in self.served.entries)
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
            subresources=frozenset(n.removeprefix(prefix) for n in names if n.startswith(prefix)),
        )


def parse(name: str | type, api_version: str | None = None) -> Query:
    if isinstance(name, type):
        if api_version is not None:
            raise TypeError(f"{name.__name__} has its own version, so api_version cannot be given")
        if custom := custom_name(name):
            return parse(custom)
        version, kind = version_and_kind(name)
        return Query(generated_name(name), kind.lower(), model=(version, kind))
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
    if not served.group:
        return CORE
    return BUILT_IN if is_built_in(served.group) else CUSTOM


def best_matches(query: Query, versions: Iterable[GroupVersion]) -> list[Match]:
    """The resources that fit a name best, each in its most preferred version."""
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

    def rank(match: Match) -> tuple[bool, int, bool]:
        # `plural.group` is what errors suggest, so it must never be ambiguous itself.
        is_full_name = bool(query.places) and match.entry.name == query.word
        return match.is_short, tier(match.served), not is_full_name

    best = min(map(rank, found), default=None)
    return _preferred(match for match in found if rank(match) == best)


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
        # difflib is slow, so it is given only the words whose letters are most alike.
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

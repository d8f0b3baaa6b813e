"""What a program can choose, whichever client library it uses."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field
from types import EllipsisType

from kcache.consistency import MaxStaleness
from kcache.informers.scopes import name_of, parse_scopes
from kcache.objects.queries import Query
from kcache.objects.resources import Resource
from kcache.transport.budgets import WriteBudget
from kcache.transport.quotas import Quota
from kcache.transport.throttle import Throttle
from kcache.util.checks import check_count, check_seconds

bypassing = ContextVar("kcache.live", default=False)


@contextlib.contextmanager
def live() -> Iterator[None]:
    """Send the gets, lists and watches of this block, and of tasks started in it, to the server."""
    token = bypassing.set(True)
    try:
        yield
    finally:
        bypassing.reset(token)


@dataclass(frozen=True, slots=True)
class Cached:
    """Cache part of a resource. Reads that the part does not cover go to the server."""

    resource: str | type
    """A model class, or a name in any of kubectl's spellings."""
    _: KW_ONLY
    namespace: str | Iterable[str] | None = None
    """One, several (with a watch for each), or None for all."""
    label_selector: str | None = None
    field_selector: str | None = None
    scopes: tuple[Query, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        name_of(self.resource)
        scopes = parse_scopes(self.namespace, self.label_selector, self.field_selector)
        object.__setattr__(self, "scopes", scopes)


@dataclass(frozen=True, slots=True, kw_only=True)
class Auto:
    """Cache what pays for itself, within these limits. `"auto"` stands for the defaults."""

    after_reads: int = 4
    """No watch starts before one read was made this often, or six times as many different ones."""
    idle_timeout: float = 300.0
    """How long a read counts towards that, and the longest that an unused watch is kept."""
    max_objects: int = 50_000
    """The most objects that a watch is started for."""
    max_bytes: int = 128 * 1024 * 1024
    """The most memory that all automatic caches may take together."""
    max_watches: int = 64
    """The most automatic caches that the client has at once."""

    def __post_init__(self) -> None:
        check_seconds("idle_timeout", self.idle_timeout, endless=True)
        for name in ("after_reads", "max_objects", "max_bytes", "max_watches"):
            check_count(name, getattr(self, name))


CacheEntry = str | type | Cached | Auto


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of every `ApiClient`, which documents them, and of `install`. Checked at once."""

    cache: CacheEntry | Iterable[CacheEntry] | None = "auto"
    max_staleness: float | None = None
    trust_misses: bool = False
    sync_timeout: float = 60
    retries: int = 10
    request_timeout: float | None = None
    throttle: Throttle | None = field(default_factory=Throttle)
    write_budgets: Sequence[WriteBudget | Quota] = ()
    discovery_cache: str | os.PathLike[str] | EllipsisType | None = ...

    def __post_init__(self) -> None:
        # Tuples, since an iterator would be empty for the second engine.
        object.__setattr__(self, "cache", _cache_entries(self.cache))
        object.__setattr__(self, "write_budgets", _budgets(self.write_budgets))
        if self.max_staleness is not None:
            check_seconds("max_staleness", self.max_staleness, endless=True)
        check_seconds("sync_timeout", self.sync_timeout, endless=True)
        if self.request_timeout is not None:
            check_seconds("request_timeout", self.request_timeout)
        check_count("retries", self.retries, least=0)
        if not isinstance(self.throttle, Throttle | None):
            raise TypeError(f"throttle must be a kcache.Throttle or None, not {self.throttle!r}")
        if not isinstance(folder := self.discovery_cache, str | os.PathLike | EllipsisType | None):
            raise TypeError(f"discovery_cache must be a folder's path or None, not {folder!r}")

    @property
    def staleness(self) -> MaxStaleness:
        given = self.max_staleness
        return MaxStaleness() if given is None else MaxStaleness(given, given)

    @property
    def explicit(self) -> list[Cached]:
        """The entries of `cache` that name a resource."""
        entries = (each for each in _cache_entries(self.cache) if not isinstance(each, Auto))
        named = (each for each in entries if not _is_exclusion(each))
        return [entry if isinstance(entry, Cached) else Cached(entry) for entry in named]

    @functools.cached_property
    def excluded(self) -> list[str]:
        """The names that `cache` gives after a minus, such as `-pods`."""
        return [str(each)[1:].lower() for each in _cache_entries(self.cache) if _is_exclusion(each)]

    def excludes(self, resource: Resource) -> bool:
        """Whether an exclusion may mean a resource. One that is ambiguous means all that it can."""
        names = [name.partition(".") for name in self.excluded]
        own = resource.plural, resource.singular, resource.kind.lower(), *resource.short_names
        groups = resource.group, f"{resource.version}.{resource.group}"
        return any(
            word in own and any(group.startswith(rest) for group in groups)
            for word, _, rest in names
        )

    @property
    def auto(self) -> Auto | None:
        return next((e for e in reversed(_cache_entries(self.cache)) if isinstance(e, Auto)), None)


def _cache_entries(cache: CacheEntry | Iterable[CacheEntry] | None) -> tuple[CacheEntry, ...]:
    if cache is None:
        return ()
    if isinstance(cache, CacheEntry):
        cache = [cache]
    if not isinstance(cache, Iterable):
        raise TypeError(f'cache must be "auto", None or a list of resources, not {cache!r}')
    entries = tuple(Auto() if entry == "auto" else entry for entry in cache)
    for entry in entries:
        if not isinstance(entry, Auto | Cached):
            name_of(str(entry)[1:] if _is_exclusion(entry) else entry)
    return entries


def _is_exclusion(entry: CacheEntry) -> bool:
    return isinstance(entry, str) and entry.startswith("-")


def _budgets(given: Sequence[WriteBudget | Quota]) -> tuple[WriteBudget | Quota, ...]:
    budgets = tuple(given) if isinstance(given, Iterable) else None
    if budgets is None or not all(isinstance(each, WriteBudget | Quota) for each in budgets):
        raise TypeError("write_budgets must be a list of kcache.WriteBudget or kcache.LoadQuota")
    return budgets

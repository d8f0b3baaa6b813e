"""What to cache."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field

from kcache.informers.holding import name_of, parse_scopes
from kcache.objects.queries import Query
from kcache.util.checks import check_count, check_seconds

bypassing = ContextVar("kcache.live", default=False)


@contextlib.contextmanager
def live() -> Iterator[None]:
    """Send the drop-in reads of this block, and of tasks started in it, to the server."""
    token = bypassing.set(True)
    try:
        yield
    finally:
        bypassing.reset(token)


@dataclass(frozen=True, slots=True)
class Cached:
    """Cache part of a resource. Reads that the part does not cover go to the server."""

    resource: str | type
    _: KW_ONLY
    namespace: str | Iterable[str] | None = None
    label_selector: str | None = None
    field_selector: str | None = None
    _scopes: tuple[Query, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        name_of(self.resource)
        scopes = parse_scopes(self.namespace, self.label_selector, self.field_selector)
        object.__setattr__(self, "_scopes", scopes)


@dataclass(frozen=True, slots=True, kw_only=True)
class Auto:
    """Cache what the program reads repeatedly. `"auto"` stands for these defaults."""

    after_reads: int = 4
    """How many times one read is made before it is worth a watch."""
    idle_timeout: float = 300.0
    """How long a read counts towards that, and how long an unused watch is kept."""
    max_objects: int = 50_000
    """The most objects that a watch is started for."""

    def __post_init__(self) -> None:
        check_count("after_reads", self.after_reads)
        check_seconds("idle_timeout", self.idle_timeout, endless=True)
        check_count("max_objects", self.max_objects)


CacheEntry = str | type | Cached | Auto


def parse_cache_option(
    cache: CacheEntry | Iterable[CacheEntry] | None,
) -> tuple[list[Cached], Auto | None]:
    if cache is None:
        return [], None
    if isinstance(cache, CacheEntry):
        cache = [cache]
    if not isinstance(cache, Iterable):
        raise TypeError(f'cache must be "auto", None or a list of resources, not {cache!r}')
    explicit, auto = [], None
    for entry in cache:
        if isinstance(entry, Auto) or entry == "auto":
            auto = entry if isinstance(entry, Auto) else Auto()
        else:
            explicit.append(entry if isinstance(entry, Cached) else Cached(entry))
    return explicit, auto

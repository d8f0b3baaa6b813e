"""Adds up the statistics of several engines."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import typing
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from kcache.engine.engine import Engine
from kcache.engine.statistics import Statistics


class Usage(NamedTuple):
    """What some engines have done."""

    statistics: Statistics
    live_reads: Mapping[tuple[str, str], int]
    """By resource and reason."""

    @classmethod
    def of(cls, engine: Engine) -> Self:
        return cls(engine.statistics(), engine.live_read_counts())

    @classmethod
    def total(cls, parts: Sequence[Usage]) -> Self:
        live_reads: Counter[tuple[str, str]] = Counter()
        for part in parts:
            live_reads.update(part.live_reads)
        return cls(add_up(part.statistics for part in parts), live_reads)

    def ended(self) -> Usage:
        """Only the totals, without what describes a running engine."""
        throttle = dataclasses.replace(
            self.statistics.throttle, limit=None, rate=None, in_flight=0, queued=0
        )
        statistics = dataclasses.replace(self.statistics, informers=(), throttle=throttle)
        return self._replace(statistics=statistics)


def add_up(parts: Iterable[Statistics]) -> Statistics:
    return typing.cast(Statistics, _add(Statistics, list(parts)))


def _add(kind: Any, values: list[Any]) -> Any:
    """Led by the declared type, so that no values at all add up to zeros."""
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = _field_types(kind).items()
        return kind(**{f: _add(each, [getattr(v, f) for v in values]) for f, each in fields})
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Mapping:
        keys = dict.fromkeys(itertools.chain(*values))
        return {key: _add(arguments[1], [v[key] for v in values if key in v]) for key in keys}
    if origin is tuple:
        return tuple(itertools.chain(*values))
    numbers = [value for value in values if value is not None]
    return sum(numbers) if numbers or type(None) not in arguments else None


_field_types = functools.cache(typing.get_type_hints)

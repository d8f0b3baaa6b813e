"""How heavy requests are, and how much of that kcache has saved and spent."""

from __future__ import annotations

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from kcache.objects.paths import Target

REQUEST_WEIGHT = 20_000
"""What a request counts as, in bytes of replies. The apiserver spends as much CPU on one as on
100 kB of a list, and the network far less."""

Key = tuple[str, str, str]
"""A measure such as `hits`, a resource, and a reason if the measure has them."""

Meter = Callable[[int, int], None]
"""Is told of requests before they are sent, and of bytes as they come. It may raise to refuse."""

# The server compresses a reply that is longer than this, if the client accepts gzip.
_COMPRESSED_ABOVE = 128 * 1024
_GZIP_WINDOW = 32 * 1024


@dataclass(frozen=True, slots=True, kw_only=True)
class Traffic:
    """What kcache has done to the load for one resource. Bytes are those of replies on the wire."""

    saved_requests: int = 0
    """The program's reads and watches that a cache answered."""
    saved_bytes: int = 0
    spent_requests: int = 0
    """kcache's own: lists, watches and proofs, also for named caches and informers."""
    spent_bytes: int = 0

    @property
    def saved(self) -> int:
        """As a weight: the bytes, plus 20 kB for each request."""
        return weight(self.saved_requests, self.saved_bytes)

    @property
    def spent(self) -> int:
        return weight(self.spent_requests, self.spent_bytes)


class Tally:
    """The running totals of one engine, by resource."""

    def __init__(self, mirror: Callable[[Key, int], None] | None = None) -> None:
        """`mirror` is told of each addition."""
        self._counts: Counter[Key] = Counter()
        self._mirror = mirror

    def add(self, measure: str, target: Target | None, amount: int = 1, reason: str = "") -> None:
        if amount:
            self._counts[key := (measure, resource_name(target), reason)] += amount
            if self._mirror is not None:
                self._mirror(key, amount)

    def save(self, target: Target | None, requests: int, size: int) -> None:
        self.add("saved_requests", target, requests)
        self.add("saved_bytes", target, size)

    def spend(self, target: Target | None, requests: int, size: int) -> None:
        self.add("spent_requests", target, requests)
        self.add("spent_bytes", target, size)

    # These may be called from any thread, so each begins with a copy, which is atomic.

    def by_reason(self, measure: str) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for (name, _, reason), count in dict(self._counts).items():
            if name == measure:
                totals[reason] += count
        return dict(totals)

    def traffic(self) -> dict[str, Traffic]:
        rows: defaultdict[str, dict[str, int]] = defaultdict(dict)
        for (measure, resource, _), count in dict(self._counts).items():
            if measure in Traffic.__dataclass_fields__:
                rows[resource][measure] = count
        return {resource: Traffic(**row) for resource, row in rows.items()}


def weight(requests: int, size: int) -> int:
    return requests * REQUEST_WEIGHT + size


def resource_name(target: Target | None) -> str:
    return "(discovery)" if target is None else f"{target.plural}.{target.group}".removesuffix(".")


def compressed_share(sample: bytes) -> float:
    """By what factor a long reply would be smaller on the wire, for each byte, than this one."""
    piece = sample[: 2 * _GZIP_WINDOW]
    return (
        len(zlib.compress(piece, 1)) / max(1, len(piece)) if len(sample) <= _COMPRESSED_ABOVE else 1
    )


def wire_size(body: bytes | None, *, accepts_gzip: bool) -> int:
    """How long a reply would be on the wire. A compressed one is estimated from a sample."""
    if body is None or not accepts_gzip or len(body) <= _COMPRESSED_ABOVE:
        return len(body or b"")
    # Only the second window is typical, since the first has nothing to refer back to.
    compressor, sizes = zlib.compressobj(1), []
    for start in (0, _GZIP_WINDOW):
        window = body[start : start + _GZIP_WINDOW]
        sizes.append(len(compressor.compress(window) + compressor.flush(zlib.Z_SYNC_FLUSH)))
    return sizes[1] * len(body) // _GZIP_WINDOW

"""How heavy requests are, and how much of that kcache has saved and spent."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from kcache.objects.paths import Target

REQUEST_WEIGHT = 20_000
"""What a request counts as, in bytes of replies. The apiserver spends as much CPU on one as on
100 kB of a list, and the network far less."""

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


class TrafficCounters:
    """The running totals behind `Traffic`."""

    def __init__(self) -> None:
        self._rows: defaultdict[str, list[int]] = defaultdict(lambda: [0, 0, 0, 0])

    def save(self, target: Target | None, requests: int, size: int) -> None:
        row = self._rows[resource_name(target)]
        row[0] += requests
        row[1] += size

    def spend(self, target: Target | None, requests: int, size: int) -> None:
        row = self._rows[resource_name(target)]
        row[2] += requests
        row[3] += size

    def snapshot(self) -> dict[str, Traffic]:
        """May be called from any thread."""
        return {
            name: Traffic(saved_requests=a, saved_bytes=b, spent_requests=c, spent_bytes=d)
            for name, (a, b, c, d) in dict(self._rows).items()
        }


def weight(requests: int, size: int) -> int:
    return requests * REQUEST_WEIGHT + size


def resource_name(target: Target | None) -> str:
    return "(discovery)" if target is None else f"{target.plural}.{target.group}".removesuffix(".")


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

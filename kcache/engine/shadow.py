"""KCACHE=shadow: compares what a cache would have answered with the server's answer."""

from __future__ import annotations

import contextlib

import msgspec

from kcache.engine.reads import Read
from kcache.informers.cache import Cache
from kcache.objects.versions import ordinal
from kcache.objects.wire import UNREADABLE, decode_page
from kcache.transport.messages import Response
from kcache.transport.traffic import Tally
from kcache.util import clock

State = dict[tuple[str, str], str]
"""The version of each object in an answer, by namespace and name."""


class _Metadata(msgspec.Struct, rename="camel"):
    name: str = ""
    namespace: str = ""
    resource_version: str = ""


class _Object(msgspec.Struct):
    metadata: _Metadata


def state_in(read: Read, response: Response) -> State | None:
    """None for a failure, or for a reply that cannot be read."""
    if response.status == 404:
        return {}
    with contextlib.suppress(*UNREADABLE):
        body = response.body or b""
        items = [body] if read.key is not None else decode_page(body).items or ()
        found = (msgspec.json.decode(each, type=_Object).metadata for each in items)
        return {(m.namespace, m.name): m.resource_version for m in found} if response.ok else None
    return None


async def time_difference(read: Read, cache: Cache, live: State, tally: Tally) -> None:
    """Count how long the cache takes to hold the server's answer, or something newer."""
    began, newest = clock.now(), max((ordinal(each) or 0 for each in live.values()), default=0)
    position = cache.position

    def has_caught_up() -> bool:
        # An answer that only lacks an object has no version to wait for, so any event will do.
        return cache.position >= newest if newest > position else cache.position > position

    held = {
        (p.namespace or "", p.name): p.version for p in cache.select(read.query, read.limit or None)
    }
    if held != live:
        await cache.changed.until(has_caught_up, cache.freshness.max_staleness.for_reads)
    tally.add("differed_milliseconds", read.target, round(1000 * (clock.now() - began)))

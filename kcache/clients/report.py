"""What KCACHE_REPORT=1 prints at exit."""

from __future__ import annotations

from collections import Counter

from kcache.host.totals import Usage

_MOST_ROWS = 20
_ADVICE = {
    "bypassed": "made inside kcache.live()",
    "credentials": "none, or a token that is not known to be the cache's user's",
    "hooks": "the client has code of its own below the library, which may add an identity",
    "descriptors": "too few file descriptors are left to serve more watches",
    "header": "a header that might change the answer, such as impersonation or a cookie",
    "parameter": "a query parameter that the cache does not model",
    "subresource": "only the server has logs, scales and the like",
    "version": "asked for a resourceVersion that the cache does not have",
    "paging": "pages of a list that the server began",
    "selector": "a selector that only the server can evaluate",
    "not_cached": "too few to start a watch; KCACHE=auto,{resource} would cache them",
    "excluded": "never cached unless named; KCACHE=auto,{resource} would cache them",
    "refused": "the right to list and watch {resource} would cache them",
    "too_large": "too many objects for a watch; KCACHE=auto,{resource} would cache them",
    "syncing": "came before the cache had its first list",
    "stale": "the cache could not show that it was up to date",
    "behind": "the cache still lacked something that this process had written or seen",
    "unreadable": "the cache met an object that it could not read",
    "miss": "the object was not in the cache; install(trust_misses=True) would answer 404",
}


def report(usage: Usage) -> str:
    statistics = usage.statistics
    hits, sent = statistics.hits + statistics.watch_hits, statistics.requests.total
    reads = hits + sum(usage.live_reads.values())
    lines = [
        f"kcache: caches answered {hits:,} of {reads:,} reads and watches."
        f" The server got {sent:,} requests, with the program's writes and kcache's own."
    ]
    rows = Counter(usage.live_reads).most_common()
    for (resource, reason), count in rows[:_MOST_ROWS]:
        advice = _ADVICE.get(reason, "see docs/caching.md").format(resource=resource)
        lines.append(f"{count:>8,} live  {resource}  {reason}: {advice}")
    if rest := sum(count for _, count in rows[_MOST_ROWS:]):
        lines.append(f"{rest:>8,} live  of other resources, or for other reasons")
    return "\n".join(lines)

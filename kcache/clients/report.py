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
    "not_cached": "a cache would not have paid for itself yet",
    "excluded": "never cached automatically",
    "refused": "the right to list and watch {resource} would cache them",
    "too_large": "beyond the limits of automatic caching",
    "syncing": "came before the cache had its first list",
    "stale": "the cache could not show that it was up to date",
    "behind": "the cache still lacked something that was written, or that this process had seen",
    "child": "the first after the program had waited for a child process, which may have written",
    "sibling": "another process had sent a write of these objects, and had no reply yet",
    "gap": "the first after a pause in which kcache may have missed changes",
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
    traffic = sorted(statistics.traffic.items(), key=lambda row: -row[1].saved - row[1].spent)
    for resource, each in traffic[:_MOST_ROWS]:
        lines.append(
            f"  {resource}: saved {each.saved_requests:,} requests and {each.saved_bytes:,} bytes,"
            f" spent {each.spent_requests:,} and {each.spent_bytes:,}"
        )
    rows = Counter(usage.live_reads).most_common()
    for (resource, reason), count in rows[:_MOST_ROWS]:
        advice = _ADVICE.get(reason, "see docs/caching.md").format(resource=resource)
        lines.append(f"{count:>8,} live  {resource}  {reason}: {advice}")
    if rest := sum(count for _, count in rows[_MOST_ROWS:]):
        lines.append(f"{rest:>8,} live  of other resources, or for other reasons")
    return "\n".join(lines)

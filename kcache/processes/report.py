"""The counts of some processes, as the text of KCACHE_REPORT=1 and `kcache status`, or as JSON."""

from __future__ import annotations

from collections import Counter
from typing import Any

from kcache.transport.traffic import Key, weight

_MOST_ROWS = 20
_EXPLANATIONS = {
    "bypassed": "made inside kcache.live()",
    "paused": "made after `kcache pause`",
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
    "gap": "the first after a pause or a streamed list, in which kcache may have missed changes",
    "unreadable": "the cache met an object that it could not read",
    "miss": "the object was not in the cache; KCACHE_TRUST_MISSES=1 would answer 404",
}
_TRAFFIC = ("saved_requests", "saved_bytes", "spent_requests", "spent_bytes")
_SHADOW = ("shadow_hits", "differed", "differed_milliseconds")


def summary(counts: Counter[Key]) -> dict[str, Any]:
    """The totals, and the same for each resource."""
    resources: dict[str, Counter[Key]] = {}
    for key, count in counts.items():
        resources.setdefault(key[1], Counter())[key] = count
    return _sums(counts) | {"resources": {name: _sums(each) for name, each in resources.items()}}


def report(counts: Counter[Key]) -> str:
    sums = summary(counts)
    hits, would = sums["hits"], sums["shadow_hits"]
    reads = hits + would + sum(sums["live"].values())
    lines = [
        f"kcache: caches answered {hits:,} of {reads:,} reads and watches. The server got"
        f" {sums['requests']:,} requests, with the program's writes and kcache's own."
    ]
    if would:
        lines.append(
            f"In shadow mode, caches would have answered {would:,} more. Savings include those."
        )
    if sums["net_weight"]:
        lines.append(f"Caches came to {_net(sums)}.")
    resources = sorted(sums["resources"].items(), key=lambda row: -abs(row[1]["net_weight"]))
    lines += [_line(name, each) for name, each in resources[:_MOST_ROWS] if each["net_weight"]]
    live = Counter(
        {(name, why): count for name, each in resources for why, count in each["live"].items()}
    ).most_common()
    for (resource, reason), count in live[:_MOST_ROWS]:
        text = _EXPLANATIONS.get(reason, "see docs/caching.md").format(resource=resource)
        lines.append(f"{count:>8,} live  {resource}  {reason}: {text}")
    if rest := sum(count for _, count in live[_MOST_ROWS:]):
        lines.append(f"{rest:>8,} live  of other resources, or for other reasons")
    return "\n".join(map(printable, lines))


def printable(text: str) -> str:
    """Names may come from a cluster, and must not steer a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _sums(counts: Counter[Key]) -> dict[str, Any]:
    measures: Counter[str] = Counter()
    live: Counter[str] = Counter()
    for (measure, _, reason), count in counts.items():
        measures[measure] += count
        if measure in ("live_reads", "live_watches"):
            live[reason] += count
    sums = {name: measures[name] for name in ("requests", *_TRAFFIC, *_SHADOW)}
    saved = weight(sums["saved_requests"], sums["saved_bytes"])
    return sums | {
        "hits": measures["hits"] + measures["watch_hits"],
        "net_weight": saved - weight(sums["spent_requests"], sums["spent_bytes"]),
        "live": dict(live),
    }


def _net(sums: dict[str, Any]) -> str:
    net = sums["net_weight"]
    return f"a net {'cost' if net < 0 else 'saving'} of {abs(net):,} in weight"


def _line(resource: str, sums: dict[str, Any]) -> str:
    line = (
        "  {resource}: saved {saved_requests:,} requests and {saved_bytes:,} bytes,"
        " spent {spent_requests:,} and {spent_bytes:,}; {net}"
    ).format(resource=resource, net=_net(sums), **sums)
    if not sums["shadow_hits"]:
        return line
    line += f". {sums['differed']:,} of {sums['shadow_hits']:,} answers would have differed"
    average = sums["differed_milliseconds"] / max(1, sums["differed"])
    return f"{line}, for {average:,.0f} ms on average" if sums["differed"] else line

"""Spreads replicas over time, moving them away from clusters that cannot run them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from kcache.fleet.shares import spread, whole_weights
from kcache.util import clock
from kcache.util.checks import check_count, check_seconds


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """The size to give each cluster now, and why some differ from their weight's share."""

    replicas: Mapping[str, int]
    """What to ask of each cluster."""
    unhealthy: frozenset[str]
    frozen: Mapping[str, int]
    """The clusters that are counted on for only so many replicas."""
    probing: frozenset[str]
    """Those of `frozen` that are asked for more, while the others still cover the gap."""
    recheck_after: float | None
    """The seconds until the plan would change even if nothing else did."""


@dataclass(slots=True)
class _Cluster:
    """What a spreader remembers of one cluster."""

    was_unhealthy: bool = False
    limit: int | None = None
    probe_at: float | None = None
    """For a cluster with a limit: when to probe it, or None while that goes on."""
    goal: int = 0
    """What it must reach by `deadline`."""
    deadline: float | None = None

    @property
    def probing(self) -> bool:
        return self.limit is not None and self.probe_at is None


class Spreader:
    """Remembers what each cluster was asked for, and whether it delivered. It does no I/O.

    :param timeout: the seconds that a cluster has to reach a size, before it is frozen where it is.
    :param probe_after: the seconds until a frozen cluster is asked for its whole share again.
    :param tolerate: as for `spread`.
    """

    def __init__(
        self, *, timeout: float = 300, probe_after: float = 600, tolerate: int = 0
    ) -> None:
        check_seconds("timeout", timeout)
        check_seconds("probe_after", probe_after)
        check_count("tolerate", tolerate, least=0)
        self._timeout = timeout
        self._probe_after = probe_after
        self._tolerate = tolerate
        self._clusters: dict[str, _Cluster] = {}

    def plan(
        self, replicas: int, weights: Mapping[str, float], *, ready: Mapping[str, int]
    ) -> Plan:
        """What to ask for now. `ready` has each healthy cluster's count, and omits the others."""
        check_count("replicas", replicas, least=0)
        weighted = whole_weights(weights)
        for name, count in ready.items():
            check_count(f"the ready replicas of {name!r}", count, least=0)
        now = clock.now()
        self._clusters = {name: self._clusters.get(name) or _Cluster() for name in weighted}
        healthy = {name: cluster for name, cluster in self._clusters.items() if name in ready}
        for name in weighted.keys() - healthy.keys():
            self._clusters[name] = _Cluster(was_unhealthy=True)
        for name, cluster in healthy.items():
            self._review(cluster, ready[name], now)

        usable = {name: weighted[name] for name in healthy}
        asked = self._ask(replicas, usable, ready)
        for name, cluster in healthy.items():
            self._expect(cluster, asked[name], ready[name], now)
        moments = [m for c in healthy.values() for m in (c.deadline, c.probe_at) if m is not None]
        return Plan(
            replicas={name: asked.get(name, 0) for name in weights},
            unhealthy=frozenset(weights.keys() - ready.keys()),
            frozen={name: c.limit for name, c in healthy.items() if c.limit is not None},
            probing=frozenset(name for name, cluster in healthy.items() if cluster.probing),
            recheck_after=min(moments) - now if moments else None,
        )

    def _review(self, cluster: _Cluster, ready: int, now: float) -> None:
        if cluster.was_unhealthy:
            # It comes back as a probe, so that no replica stops before its successor is ready.
            cluster.was_unhealthy, cluster.limit = False, ready
        if ready >= cluster.goal:
            cluster.deadline = None
        if cluster.deadline is not None and now >= cluster.deadline:
            cluster.limit, cluster.probe_at, cluster.deadline = ready, now + self._probe_after, None
        elif cluster.probe_at is not None and now >= cluster.probe_at:
            cluster.probe_at = cluster.deadline = None
        if cluster.probing:
            cluster.limit = ready

    def _ask(
        self, replicas: int, weights: dict[str, int], ready: Mapping[str, int]
    ) -> dict[str, int]:
        clusters = {name: self._clusters[name] for name in weights}
        frozen = {n: c.limit for n, c in clusters.items() if c.limit is not None and not c.probing}
        hoped = self._shares(replicas, weights, frozen)
        probed = [name for name, cluster in clusters.items() if cluster.probing]
        for name in probed:
            if ready[name] >= hoped[name]:
                clusters[name].limit = None
        short = {name: ready[name] for name in probed if ready[name] < hoped[name]}
        if not short:
            return hoped
        if len(frozen) + len(short) == len(weights):  # Nobody is left to cover the gap.
            return hoped
        return self._shares(replicas, weights, frozen | short) | {n: hoped[n] for n in short}

    def _shares(
        self, replicas: int, weights: dict[str, int], limits: dict[str, int]
    ) -> dict[str, int]:
        if not weights:
            return {}
        if len(limits) == len(weights) and (gap := replicas - sum(limits.values())) > 0:
            # Pending pods are what makes a cluster's autoscaler add nodes, so keep asking.
            return {name: limits[name] + extra for name, extra in spread(gap, weights).items()}
        tolerate = min(self._tolerate, len(weights) - 1)
        return spread(replicas, weights, limits=limits, tolerate=tolerate)

    def _expect(self, cluster: _Cluster, asked: int, ready: int, now: float) -> None:
        if ready >= asked:
            cluster.deadline = None
        elif cluster.deadline is None:
            cluster.goal, cluster.deadline = asked, now + self._timeout
        else:
            # Asking for more moves neither goal nor deadline: a cluster that is stuck would never
            # be frozen under rising demand, or one that keeps up would be.
            cluster.goal = min(cluster.goal, asked)

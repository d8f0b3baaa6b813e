"""Spreads replicas over time, moving them away from clusters that cannot run them."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from kcache.fleet.migration import next_sizes
from kcache.fleet.shares import spread, whole_weights
from kcache.util import clock
from kcache.util.checks import check_count, check_seconds

_Count = Annotated[int, msgspec.Meta(ge=0)]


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


class _Cluster(msgspec.Struct, omit_defaults=True):
    """What a spreader remembers of one cluster."""

    was_unhealthy: bool = False
    limit: _Count | None = None
    """For a frozen cluster, the replicas that it is counted on for."""
    probe_at: float | None = None
    """For a cluster with a limit: when to probe it, or None while that goes on."""
    goal: _Count = 0
    """What it must reach by `deadline`."""
    deadline: float | None = None

    @property
    def probing(self) -> bool:
        return self.limit is not None and self.probe_at is None


class _Memory(msgspec.Struct):
    """The saved form of a spreader. Its times are those of the wall clock."""

    version: Literal[1]
    clusters: dict[str, _Cluster]
    asked: dict[str, _Count]


class Spreader:
    """Remembers what each cluster was asked for, and whether it delivered. It does no I/O.

    A cluster that has not reached its size in time is `frozen`, and the gap goes to the others. It
    is later `probing`: asked for its whole share, while the others still cover what is not ready.
    If all are frozen, all are asked for the gap, since pending pods make an autoscaler add nodes.
    If none is healthy, all get 0. `step` does not slow the recovery from a loss.

    Args:
        timeout: The seconds that a cluster has to reach a size, before it is frozen where it is.
        probe_after: The seconds until a frozen cluster is asked for its whole share again.
        tolerate: As for `spread`.
        step: How many replicas may start beyond the count, while they move. By default, all.
    """

    def __init__(
        self,
        *,
        timeout: float = 300,
        probe_after: float = 600,
        tolerate: int = 0,
        step: int | None = None,
    ) -> None:
        check_seconds("timeout", timeout)
        check_seconds("probe_after", probe_after)
        check_count("tolerate", tolerate, least=0)
        if step is not None:
            check_count("step", step)
        self._step = step
        self._timeout = timeout
        self._probe_after = probe_after
        self._tolerate = tolerate
        self._clusters: dict[str, _Cluster] = {}
        self._asked: dict[str, int] = {}
        # Taken once, so that a memory that has not changed is saved as the same text.
        self._wall_clock_offset = round(time.time() - clock.now(), 3)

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
        needed, target = self._target(replicas, usable, ready)
        probing = frozenset(name for name, cluster in healthy.items() if cluster.probing)
        asked = self._asked = next_sizes(
            dict.fromkeys(weights, 0) | target,
            {name: ready[name] for name in weights if name in ready},
            self._asked,
            needed=needed,
            step=self._step,
            doubtful=probing,
        )
        for name, cluster in healthy.items():
            self._expect(cluster, asked[name], ready[name], now)
        moments = [m for c in healthy.values() for m in (c.deadline, c.probe_at) if m is not None]
        return Plan(
            replicas={name: asked.get(name, 0) for name in weights},
            unhealthy=frozenset(weights.keys() - ready.keys()),
            frozen={name: c.limit for name, c in healthy.items() if c.limit is not None},
            probing=probing,
            recheck_after=min(moments) - now if moments else None,
        )

    def save(self) -> str:
        """Its memory, as JSON. The text changes only when the memory does."""
        offset = self._wall_clock_offset
        clusters = {name: _shifted(cluster, offset) for name, cluster in self._clusters.items()}
        return msgspec.json.encode(_Memory(1, clusters, self._asked), order="sorted").decode()

    def restore(self, saved: str) -> None:
        """Replace its memory with what `save` gave, in this process or another."""
        try:
            memory = msgspec.json.decode(saved, type=_Memory)
        except msgspec.DecodeError as error:
            raise ValueError(f"this is not the saved memory of a Spreader: {error}") from None
        now, offset = clock.now(), -self._wall_clock_offset
        self._asked = memory.asked
        self._clusters = {name: _shifted(each, offset) for name, each in memory.clusters.items()}
        for cluster in self._clusters.values():
            # The machine that saved it may have had a fast clock, or longer settings.
            if cluster.deadline is not None:
                cluster.deadline = min(cluster.deadline, now + self._timeout)
            if cluster.probe_at is not None:
                cluster.probe_at = min(cluster.probe_at, now + self._probe_after)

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

    def _target(
        self, replicas: int, weights: dict[str, int], ready: Mapping[str, int]
    ) -> tuple[int, dict[str, int]]:
        """How many replicas should be ready, and the sizes that the clusters should move to."""
        clusters = {name: self._clusters[name] for name in weights}
        frozen = {n: c.limit for n, c in clusters.items() if c.limit is not None and not c.probing}
        hoped = self._shares(replicas, weights, frozen)
        probed = [name for name, cluster in clusters.items() if cluster.probing]
        for name in probed:
            if ready[name] >= hoped[name]:
                clusters[name].limit = None
        short = {name: ready[name] for name in probed if ready[name] < hoped[name]}
        needed = max(replicas, sum(hoped.values()))
        if not short or len(frozen) + len(short) == len(weights):  # No gap, or none to cover it.
            return needed, hoped
        covering = self._shares(replicas, weights, frozen | short)
        return needed, covering | {name: hoped[name] for name in short}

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


def _shifted(cluster: _Cluster, seconds: float) -> _Cluster:
    """A copy with its times on another clock, to the millisecond."""
    times = {"deadline": cluster.deadline, "probe_at": cluster.probe_at}
    shifted = {name: round(at + seconds, 3) for name, at in times.items() if at is not None}
    return msgspec.structs.replace(cluster, **shifted)

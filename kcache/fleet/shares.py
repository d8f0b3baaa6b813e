"""Splits a number of replicas between clusters."""

from __future__ import annotations

import bisect
import heapq
import math
from collections.abc import Collection, Mapping
from fractions import Fraction

from kcache.util.checks import check_count

# Dealing this many replicas one by one takes some 10 ms of the event loop.
_MOST_DEALT = 10_000


def spread(
    replicas: int,
    weights: Mapping[str, float],
    *,
    unhealthy: Collection[str] = (),
    limits: Mapping[str, int] | None = None,
    tolerate: int = 0,
) -> dict[str, int]:
    """Each cluster's share of `replicas`, in proportion to its weight. They sum to `replicas`.

    Each share is the exact one rounded up or down. Up to 10,000 replicas, asking for more never
    takes one from a cluster. If the replicas have no place, that is a ValueError. Where `tolerate`
    cannot be met, it comes as near as it can.

    Args:
        unhealthy: Clusters that get none.
        limits: The most that some clusters may get. The rest goes to the others.
        tolerate: Add the fewest replicas that leave `replicas` if any so many clusters are lost.
    """
    check_count("replicas", replicas, least=0)
    check_count("tolerate", tolerate, least=0)
    if isinstance(unhealthy, str):
        raise TypeError(f"unhealthy must be a collection of names, such as [{unhealthy!r}]")
    limits = dict(limits or {})
    for name, limit in limits.items():
        check_count(f"the limit of {name!r}", limit, least=0)
        if name not in weights:
            raise ValueError(f"{name!r} has a limit but no weight")
    weighted = whole_weights(weights)
    if replicas and tolerate and tolerate >= len(weighted):
        raise ValueError(f"cannot tolerate losing {tolerate} of {len(weighted)} weighted clusters")
    usable = {name: weight for name, weight in weighted.items() if name not in unhealthy}
    shares = _fill(replicas, usable, limits)
    if survivors := max(len(usable) - tolerate, 1) if tolerate and replicas else 0:
        shares = _overprovision(shares, replicas, survivors, limits)
    return {name: shares.get(name, 0) for name in weights}


def whole_weights(weights: Mapping[str, float]) -> dict[str, int]:
    """The weights above zero, as the smallest integers in the same ratio, heaviest first."""
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must map clusters to numbers, not be a {type(weights).__name__}")
    for name, weight in weights.items():
        if isinstance(weight, bool) or not isinstance(weight, int | float | Fraction):
            raise TypeError(f"the weight of {name!r} must be a number, not {weight!r}")
        if not 0 <= weight < math.inf:
            raise ValueError(f"the weight of {name!r} must be finite and 0 or more, not {weight}")
    # Converted through text, so that the float 0.2 is exactly a fifth.
    exact = {name: Fraction(str(weight)) for name, weight in weights.items() if weight}
    scale = math.lcm(*(weight.denominator for weight in exact.values()))
    divisor = math.gcd(*(int(weight * scale) for weight in exact.values()))
    order = sorted(exact, key=lambda name: (-exact[name], name))
    return {name: int(exact[name] * scale) // divisor for name in order}


def _fill(replicas: int, weights: dict[str, int], limits: dict[str, int]) -> dict[str, int]:
    full: dict[str, int] = {}
    while free := {name: weight for name, weight in weights.items() if name not in full}:
        shares = _apportion(replicas - sum(full.values()), free)
        over = {name: limits[name] for name in free if shares[name] > limits.get(name, math.inf)}
        if not over:
            return {name: full[name] if name in full else shares[name] for name in weights}
        full |= over
    if replicas and not weights:
        raise ValueError(f"no healthy cluster has a weight, so {replicas} replicas have no place")
    if replicas:
        raise ValueError(f"the limits leave room for {sum(full.values())} of {replicas} replicas")
    return {}


def _apportion(replicas: int, weights: dict[str, int]) -> dict[str, int]:
    """Each share is the exact one rounded up or down, and none falls when `replicas` rises.

    Rounding by largest remainder lacks the second property: scaling up would stop busy workers.
    This is Tijdeman's rule for the chairman assignment problem. A cluster may take the next replica
    once it is owed 1/slack of one; of those that may, it goes to the first to fall too far behind.
    """
    total = sum(weights.values())
    rounds, rest = divmod(replicas, total)  # After each `total` replicas, all shares are exact.
    if rest > _MOST_DEALT or len(weights) == 1:
        shares = {name: replicas * weight // total for name, weight in weights.items()}
        by_remainder = sorted(weights, key=lambda name: -(replicas * weights[name] % total))
        for name in by_remainder[: replicas - sum(shares.values())]:
            shares[name] += 1
        return shares
    slack, sizes = 2 * (len(weights) - 1), list(weights.values())
    dealt = [0] * len(sizes)

    def turn(index: int, owed: int) -> int:
        """The replica at which a cluster is owed `owed / slack` more than it has been dealt."""
        return -(-(dealt[index] * slack + owed) * total // (sizes[index] * slack))

    early = sorted((turn(index, 1), index) for index in range(len(sizes)))
    ready: list[tuple[int, int]] = []
    for replica in range(1, rest + 1):
        while early and early[0][0] <= replica:
            _, index = heapq.heappop(early)
            heapq.heappush(ready, (turn(index, slack - 1), index))
        _, index = heapq.heappop(ready)
        dealt[index] += 1
        heapq.heappush(early, (turn(index, 1), index))
    return {
        name: rounds * weights[name] + extra for name, extra in zip(weights, dealt, strict=True)
    }


def _overprovision(
    shares: dict[str, int], replicas: int, survivors: int, limits: dict[str, int]
) -> dict[str, int]:
    """Raise the smallest shares until any `survivors` clusters hold `replicas` between them."""

    def raised_to(level: int) -> dict[str, int]:
        return {name: max(has, min(level, limits.get(name, level))) for name, has in shares.items()}

    def worst_case(candidate: dict[str, int]) -> int:
        return sum(sorted(candidate.values())[:survivors])

    # Limits may put the goal out of reach, and then replicas that bring it no nearer are waste.
    goal = min(replicas, worst_case(raised_to(replicas)))
    level = bisect.bisect_left(range(replicas), goal, key=lambda n: worst_case(raised_to(n)))
    result = raised_to(level - 1)
    for name, share in raised_to(level).items():
        if worst_case(result) >= goal:
            break
        result[name] = share
    return result

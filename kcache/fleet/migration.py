"""Moves replicas between clusters without a dip: new ones start before old ones stop."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from kcache.fleet.shares import spread


def next_sizes(
    target: Mapping[str, int],
    ready: Mapping[str, int],
    asked: Mapping[str, int],
    *,
    needed: int,
    step: int | None,
    doubtful: Collection[str],
) -> dict[str, int]:
    """What to ask of each cluster in `ready` now, on the way to `target`.

    Args:
        asked: What each was last asked for, where that is known.
        needed: How many replicas must stay ready.
        step: How many may be starting beyond those.
        doubtful: Clusters that may be unable to grow, which get what the others leave of `step`.
    """
    # A cluster that was just scaled down may still report replicas that are about to stop.
    certain = {name: min(count, asked.get(name, count)) for name, count in ready.items()}
    sizes = {name: min(count, target[name]) for name, count in certain.items()}
    for counts in certain, ready:
        _raise_towards(sizes, counts, needed - sum(sizes.values()))
    sizes = {name: max(size, min(ready[name], target[name])) for name, size in sizes.items()}
    if step is None:
        return {name: max(size, target[name]) for name, size in sizes.items()}

    ceiling = max(needed, sum(sizes.values())) + step
    for names in ready.keys() - set(doubtful), doubtful:
        # Replicas that are already starting come first, or each plan could move them elsewhere.
        starting = {name: min(asked.get(name, 0), target[name]) for name in names}
        for goals in starting, {name: target[name] for name in names}:
            _raise_towards(sizes, goals, ceiling - sum(sizes.values()))
    return sizes


def _raise_towards(sizes: dict[str, int], goals: Mapping[str, int], most: int) -> None:
    """Add up to `most` in all, in proportion to how far each size is below its goal."""
    gaps = {name: goal - sizes[name] for name, goal in goals.items() if goal > sizes[name]}
    for name, extra in spread(max(min(most, sum(gaps.values())), 0), gaps).items():
        sizes[name] += extra

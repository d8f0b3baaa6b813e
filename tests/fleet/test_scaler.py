import asyncio
import math

import pytest

from kcache.fleet import QueueScaler
from tests.controller.support import simulated


async def counts(lengths, current):
    """The counts for lengths that are read 100 s apart."""

    async def length():
        if isinstance(answer := lengths[len(found)], Exception):
            raise answer
        return await asyncio.sleep(1e6) if answer == "hangs" else answer

    found = []
    scaler = QueueScaler(length, per_worker=5, min_replicas=1, max_replicas=20, stabilization=250)
    for _ in lengths:
        found.append(current := await scaler.replicas(current))
        await asyncio.sleep(100)
    return found


@simulated
async def test_it_rises_at_once_and_falls_after_the_window_within_bounds():
    assert await counts([11, 500, 50, 0, 0, 0, 0], 1) == [3, 20, 20, 20, 10, 1, 1]


@simulated
async def test_a_restart_does_not_cut_the_window_short():
    assert await counts([0, 0, 0, 0], 8) == [8, 8, 8, 1]


@pytest.mark.parametrize("failure", [OSError(), "hangs", "12", None, -1, math.nan, math.inf, True])
@simulated
async def test_the_count_holds_while_the_source_fails(failure, caplog):
    assert await counts([40, *[failure] * 4, 0, 0, 0], 1) == [8, 8, 8, 8, 8, 8, 8, 1]
    assert caplog.text.count("the count holds") == 1


def test_bounds_that_cross_are_refused():
    with pytest.raises(ValueError, match="max_replicas must be at least 5"):
        QueueScaler(int, per_worker=1, min_replicas=5, max_replicas=4)

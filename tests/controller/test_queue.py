import asyncio
import math
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kcache
from kcache.controller import WorkQueue
from kcache.controller.queue import OVERTAKES
from tests.controller.support import simulated
from tests.transport.simulation import now


async def take_all(queue):
    keys = []
    while queue.statistics().depth:
        keys.append(await queue.get())
        queue.done(keys[-1])
    return keys


async def stays_empty(queue):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(queue.get(), 10_000)
    return True


@simulated
async def test_a_waiting_key_is_held_once_and_keeps_its_place():
    queue = WorkQueue()
    for key in "abacb":
        queue.add(key)
    assert await take_all(queue) == ["a", "b", "c"]
    assert queue.statistics().adds == 3


@simulated
async def test_a_key_added_while_it_runs_runs_once_more_afterwards():
    queue = WorkQueue()
    queue.add("a")
    await queue.get()
    queue.add("a")
    queue.add("a")
    assert await stays_empty(queue)
    queue.done("a")
    assert await take_all(queue) == ["a"]


@simulated
async def test_backoff_doubles_from_5_ms_to_1000_s_and_a_success_resets_it():
    queue, times = WorkQueue(), []
    queue.add("a")
    for _ in range(2001):
        await queue.get()
        times.append(now())
        queue.done("a", retry=True)
    expected = [min(0.005 * 2 ** min(n, 30), 1000) for n in range(2000)]
    assert [b - a for a, b in pairwise(times)] == pytest.approx(expected, abs=1e-4)
    queue.add("a")
    queue.done(await queue.get())
    assert await stays_empty(queue), "the run that succeeded was the retry"
    queue.add("a")
    queue.done(await queue.get(), retry=True)
    began = now()
    await queue.get()
    assert now() - began == pytest.approx(0.005, abs=1e-4)


@simulated
async def test_a_change_during_a_failing_run_does_not_wait_for_the_backoff():
    queue = WorkQueue(first_backoff=100)
    queue.add("a")
    await queue.get()
    queue.add("a")
    queue.done("a", retry=True)
    assert await take_all(queue) == ["a"]
    assert now() < 1
    assert await stays_empty(queue)


@pytest.mark.parametrize("delays", [(5, 60), (60, 5)])
@simulated
async def test_the_sooner_delay_counts_and_outlasts_an_earlier_run(delays):
    queue = WorkQueue()
    for delay in (*delays, 0):
        queue.add("a", after=delay)
    assert await take_all(queue) == ["a"]
    queue.done(await queue.get())
    assert now() == pytest.approx(5)
    assert await stays_empty(queue)


@simulated
async def test_changes_overtake_low_priority_keys_and_promote_them():
    queue = WorkQueue()
    for key in "abc":
        queue.add(key, low_priority=True)
    queue.add("d")
    queue.add("c")
    queue.add("d", low_priority=True)
    assert await take_all(queue) == ["d", "c", "a", "b"]


@simulated
async def test_low_priority_keys_do_not_starve_and_retries_keep_their_priority():
    queue = WorkQueue()
    queue.add("old", low_priority=True)
    queue.done(await queue.get(), retry=True)
    await asyncio.sleep(1)
    for number in range(200):
        queue.add(number)
    assert (await take_all(queue)).index("old") == OVERTAKES


@simulated
async def test_a_cancelled_getter_loses_no_key():
    queue = WorkQueue()
    first, second = asyncio.create_task(queue.get()), asyncio.create_task(queue.get())
    await asyncio.sleep(1)
    queue.add("a")
    first.cancel()
    assert await second == "a"


@simulated
async def test_statistics_and_clear():
    queue = WorkQueue(name="jobs")
    for key in "abcd":
        queue.add(key)
    queue.add("e", after=50)
    await asyncio.sleep(2)
    queue.done(await queue.get(), retry=True)
    await queue.get()
    await asyncio.sleep(3)
    await queue.get()
    await asyncio.sleep(1)
    seen = queue.statistics()
    assert (seen.name, seen.depth, seen.delayed, seen.running, seen.retries) == ("jobs", 2, 1, 2, 1)
    assert (seen.unfinished_seconds, seen.longest_running_seconds) == pytest.approx((5, 4))
    assert (seen.waited.at_most[1], seen.waited.at_most[2.5], seen.waited.count) == (0, 2, 3)
    assert seen.waited.seconds == pytest.approx(9)
    queue.clear()
    queue.done("b")
    assert await stays_empty(queue)


@simulated
async def test_mistakes_are_named():
    queue = WorkQueue()
    with pytest.raises(kcache.UsageError, match="does not follow a get"):
        queue.done("a")
    for delay in (-1, math.nan, math.inf):
        with pytest.raises(ValueError, match="after"):
            queue.add("a", after=delay)
    with pytest.raises(ValueError, match="below first_backoff"):
        WorkQueue(first_backoff=2, max_backoff=1)


STEPS = st.tuples(st.sampled_from("abc"), st.sampled_from([0, 0, 0.5, 3]), st.booleans())


@given(st.lists(STEPS, max_size=40), st.randoms(use_true_random=False))
def test_no_key_runs_twice_at_once_and_every_add_is_followed_by_a_run(steps, random):
    @simulated
    async def check():
        queue, busy, owed = WorkQueue(), set(), set()

        async def work():
            while True:
                key = await queue.get()
                assert key not in busy
                busy.add(key)
                owed.discard(key)
                await asyncio.sleep(random.choice([0, 1, 2]))
                busy.remove(key)
                if failed := now() < 50 and random.randrange(4) == 1:
                    owed.add(key)
                queue.done(key, retry=failed)

        async with asyncio.TaskGroup() as group:
            workers = [group.create_task(work()) for _ in range(3)]
            for key, after, low_priority in steps:
                owed.add(key)
                queue.add(key, after=after, low_priority=low_priority)
                await asyncio.sleep(random.choice([0, 0.5, 1]))
            await asyncio.sleep(2000)
            for worker in workers:
                worker.cancel()
        assert not owed
        assert not (queue._failures or queue._retrying or queue._delayed or queue._again)

    check()

"""What becomes of a reconcile's outcome, and how reconciles stop, on a virtual clock."""

import asyncio
import contextlib

import pytest

from kcache.controller import Key, Requeue, WorkQueue
from kcache.controller.stopping import Term, current_term
from kcache.controller.workers import Workers
from tests.controller.support import Calls, running, simulated
from tests.transport.simulation import now


@contextlib.asynccontextmanager
async def serving(reconcile, names="a", *, count=1, timeout=None, grace=5):
    queue, workers = WorkQueue(first_backoff=1), Workers("test", reconcile, count, timeout, grace)
    for name in names:
        queue.add(Key(name))
    async with running(workers.serve(queue)) as task:
        yield workers, task


@simulated
async def test_each_outcome_sets_the_next_run(caplog):
    cancelled = asyncio.CancelledError()
    outcomes = [ValueError("no"), Requeue(), cancelled, Requeue(after=30), Requeue(), None]
    times = []

    async def reconcile(key):
        times.append(now())
        if isinstance(outcome := outcomes.pop(0), BaseException):
            raise outcome
        return outcome

    async with serving(reconcile) as (workers, _):
        await asyncio.sleep(5000)
    assert times == pytest.approx([0, 1, 3, 7, 37, 38], abs=1e-3)
    assert workers.results == {"success": 1, "error": 2, "requeue": 2, "requeue_after": 1}
    assert caplog.text.count("reconcile failed controller='test' key='a'") == 2


@simulated
async def test_another_result_is_reported_once(caplog):
    async with serving(lambda key: asyncio.sleep(0, 30), "ab") as (workers, _):
        await asyncio.sleep(100)
    assert workers.results["success"] == 2
    assert caplog.text.count("return None or Requeue") == 1


@simulated
async def test_no_more_than_the_workers_run_at_once():
    times = []

    async def reconcile(key):
        times.append(round(now()))
        await asyncio.sleep(10)

    async with serving(reconcile, "abcdefg", count=3):
        await asyncio.sleep(100)
    assert times == [0, 0, 0, 10, 10, 10, 20]


@simulated
async def test_a_slow_reconcile_is_cancelled_and_retried(caplog):
    async def slow(key):
        await asyncio.sleep(100 if len(calls.keys) == 1 else 0)
        if key.name == "b" and calls.names.count("b") == 1:
            raise TimeoutError("its own")

    async with serving(calls := Calls(slow), "ab", timeout=20) as (workers, _):
        await asyncio.sleep(22)
    assert calls.names == ["a", "b", "a", "b"]
    assert (workers.timeouts, workers.results["error"]) == (1, 2)
    assert "reconcile timed out after 20 s" in caplog.text


@pytest.mark.parametrize(
    ("takes", "second_cancel", "stopped_at", "finished"),
    [(3, None, 3, 1), (100, None, 6, 0), (100, 1, 2, 0)],
)
@simulated
async def test_cancelling_allows_a_grace_period(takes, second_cancel, stopped_at, finished):
    calls = Calls(lambda key: asyncio.sleep(takes))
    async with serving(calls, "ab") as (workers, task):
        await asyncio.sleep(1)
        task.cancel()
        if second_cancel:
            await asyncio.sleep(second_cancel)
            task.cancel()
        await asyncio.wait([task])
    assert task.cancelled()
    assert now() == pytest.approx(stopped_at)
    assert (calls.names, workers.results["success"]) == (["a"], finished)


@simulated
async def test_a_reconcile_that_swallows_cancellation_is_cancelled_again(caplog):
    async def stubborn(key):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(1000)
        await asyncio.sleep(1000)

    async with serving(stubborn, grace=0):
        await asyncio.sleep(1)
    assert now() == pytest.approx(6)
    assert "still running task='kcache test reconcile a'" in caplog.text


@simulated
async def test_the_end_of_a_term_ends_the_grace_period():
    current_term.set(Term(until=3))
    async with serving(lambda key: asyncio.sleep(100), grace=60):
        await asyncio.sleep(1)
    assert now() == pytest.approx(3)


@simulated
async def test_nothing_starts_once_a_term_is_over():
    current_term.set(Term(until=15))
    async with serving(calls := Calls(lambda key: asyncio.sleep(10)), "abcd"):
        await asyncio.sleep(100)
    assert calls.names == ["a", "b"]

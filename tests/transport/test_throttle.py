"""The throttle against simulated servers. Times here are virtual, so they are exact."""

import asyncio
import itertools
import logging
import random

import pytest
from aiolimiter import AsyncLimiter
from hypothesis import given, settings
from hypothesis import strategies as st

from kcache import Throttle, WriteBudget
from tests.transport.simulation import (
    LEASE,
    PODS,
    Seats,
    busy_loop,
    connected,
    healthy,
    now,
    request,
    response,
    send_all,
    simulated,
    status,
    too_many,
)

ADAPTIVE = Throttle()
EVENTS = "/api/v1/namespaces/a/events"


def refused_share(sent):
    return sum(each.status == 429 for each in sent) / len(sent)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        *[({"qps": bad}, ValueError) for bad in (0, -1, float("nan"), float("inf"))],
        ({"qps": "5"}, TypeError),
        ({"qps": True}, TypeError),
        ({"qps": 5, "burst": 0}, ValueError),
        ({"qps": 5, "burst": 1.5}, TypeError),
        ({"burst": 10}, ValueError),
    ],
)
def test_bad_settings_are_named(options, error):
    with pytest.raises(error, match=list(options)[-1]):
        Throttle(**options)


@simulated
async def test_a_healthy_server_meets_only_a_quick_slow_start():
    async with connected(throttle=ADAPTIVE) as (transport, _):
        await send_all(transport, 1000)
        assert now() < 0.121  # Ten rounds of the connection pool, and two of slow start.
        delayed = transport.statistics().throttle.delayed
        await send_all(transport, 100)
        state = transport.statistics().throttle
    assert (state.limit, state.rate, state.cuts, state.delayed) == (100, None, 0, delayed)


@pytest.mark.parametrize(
    ("seats", "queue", "latency"), [(4, 0, 0.01), (4, 10, 0.01), (1, 0, 0.01), (50, 0, 0.2)]
)
@simulated
async def test_a_batch_finds_the_seats_that_it_has(seats, queue, latency):
    server = Seats(seats, queue, latency)
    async with connected(server, throttle=ADAPTIVE) as (transport, sent):
        replies = await send_all(transport, 3000)
    assert all(reply.ok for reply in replies)
    assert 3000 / now() > 0.8 * seats / latency
    assert refused_share(sent) < 0.03
    assert server.longest_retry_after <= 2


@simulated
async def test_clients_that_share_seats_all_finish():
    server = Seats(4)

    async def batch():
        async with connected(server, throttle=ADAPTIVE) as (transport, sent):
            assert all(reply.ok for reply in await send_all(transport, 400))
        return refused_share(sent)

    assert max(await asyncio.gather(*(batch() for _ in range(6)))) < 0.2


@simulated
async def test_the_rate_falls_when_one_at_a_time_is_too_many():
    proxy, rates = AsyncLimiter(10, 0.2), []

    async def serve(request):
        rates.append(transport.statistics().throttle.rate)
        is_allowed = proxy.has_capacity()
        if is_allowed:
            await proxy.acquire()
        await asyncio.sleep(0.002)
        return response() if is_allowed else too_many()

    async with connected(serve, throttle=ADAPTIVE) as (transport, sent):
        assert all(reply.ok for reply in await send_all(transport, 1500))
    assert 1500 / now() > 45
    assert refused_share(sent) < 0.1
    assert 25 < rates[1000] < 100


@simulated
async def test_it_almost_stops_during_an_outage_and_recovers_after():
    async def serve(request):
        await asyncio.sleep(0.05)
        return too_many() if now() < 5 else response()

    async with connected(serve, throttle=ADAPTIVE) as (transport, sent):
        assert all(reply.ok for reply in await send_all(transport, 2000))
        assert transport.statistics().throttle.limit == 100
    assert sum(2 < each.at < 5 for each in sent) <= 7
    assert now() < 13


@simulated
async def test_old_overload_is_forgotten_by_an_idle_client():
    async def serve(request):
        return too_many() if now() < 60 else await healthy(request)

    async with connected(serve, throttle=ADAPTIVE) as (transport, _):
        await send_all(transport, 1)
        assert transport.statistics().throttle.rate == 2
        await asyncio.sleep(60)
        began = now()
        await send_all(transport, 32)
    assert now() - began == pytest.approx(0.01, abs=1e-4)


@simulated
async def test_rising_latency_shortens_the_queue_in_the_server():
    async with connected(Seats(4, 1000, 0.1), throttle=ADAPTIVE) as (transport, _):
        await send_all(transport, 800)
        state = transport.statistics().throttle
    assert state.cuts > state.refusals == 0
    assert state.limit < 30
    assert 800 / now() > 40


@simulated
async def test_requests_that_are_always_slow_are_not_overload():
    async def serve(request):
        await asyncio.sleep({"GET": random.uniform(0.001, 3), "POST": 2}.get(request.method, 0.001))
        return response()

    async with connected(serve, throttle=ADAPTIVE) as (transport, _):
        await send_all(transport, 50, "PUT", f"{PODS}/web")
        await asyncio.gather(send_all(transport, 300, "GET"), send_all(transport, 300, "POST"))
        assert transport.statistics().throttle.cuts == 0


@simulated
async def test_a_rate_limit_on_one_resource_slows_no_other():
    async def serve(request):
        reply = await healthy(request)
        return (
            status(429, "limit reached on type Server") if request.url.endswith(EVENTS) else reply
        )

    async with connected(serve, throttle=ADAPTIVE) as (transport, _):
        events = asyncio.create_task(send_all(transport, 200, "POST", EVENTS))
        await asyncio.sleep(5)
        await send_all(transport, 1000)
        assert now() < 5.15
        assert {reply.status for reply in await events} == {429}


@simulated
async def test_calls_that_hang_do_not_stop_the_others():
    async def serve(request):
        await asyncio.sleep(600 if request.method == "PUT" else 0.01)
        return response()

    async with connected(serve, throttle=ADAPTIVE) as (transport, _):
        hung = asyncio.create_task(send_all(transport, 32, "PUT"))
        await asyncio.sleep(0.01)
        await send_all(transport, 10)
        assert now() < 1.1
        await hung


@pytest.mark.parametrize(("throttle", "bound"), [(ADAPTIVE, 0.05), (Throttle(qps=20), 0.2)])
@pytest.mark.parametrize("bulk", ["POST", "GET"])
@simulated
async def test_leases_and_other_kinds_of_call_do_not_starve(throttle, bound, bulk):
    async with connected(Seats(4), throttle=throttle) as (transport, _):
        batch = asyncio.create_task(send_all(transport, 1000, bulk))
        await asyncio.sleep(0.5)
        for call in [("PUT", LEASE), ("GET", LEASE), ("GET" if bulk == "POST" else "PUT", PODS)]:
            began = now()
            await transport.send(request(*call))
            assert now() - began < bound
        await batch


@simulated
async def test_one_lease_call_at_a_time_passes_writes_that_fill_the_pool():
    async def serve(request):
        await asyncio.sleep(0.5 if request.is_lease else 30)
        return response()

    async with connected(serve, throttle=ADAPTIVE) as (transport, sent):
        batch = asyncio.create_task(send_all(transport, 200))
        await asyncio.sleep(10)
        await send_all(transport, 2, "PUT", LEASE)
        await batch
    leases = [each for each in sent if each.path == LEASE]
    assert [each.at for each in leases] == pytest.approx([10, 10.5], abs=1e-3)
    assert all(each.request.streaming for each in leases)  # The pool that has no limit.


@pytest.mark.parametrize("fields", [{"streaming": True}, {"throttled": False}])
@simulated
async def test_streams_and_discovery_take_no_slot(fields):
    async with connected(throttle=Throttle(qps=1)) as (transport, sent):
        await send_all(transport, 200, "GET", **fields)
    assert sent[-1].at < 0.001


@pytest.mark.parametrize(("qps", "burst", "at_once"), [(5, 10, 10), (20, None, 20), (0.5, None, 1)])
@simulated
async def test_qps_and_burst_are_a_ceiling(qps, burst, at_once):
    async with connected(throttle=Throttle(qps=qps, burst=burst)) as (transport, sent):
        await asyncio.gather(*(transport.send(request(body=n)) for n in range(50)))
    assert [each.request.body for each in sent] == list(range(50))
    expected = [max(0, (n + 1 - at_once) / qps) for n in range(50)]
    assert [each.at for each in sent] == pytest.approx(expected, abs=1e-4)


@simulated
async def test_a_busy_event_loop_still_reaches_the_ceiling():
    async with connected(throttle=Throttle(qps=500)) as (transport, _), busy_loop(0.01):
        await send_all(transport, 2000)
    assert 3 <= now() < 3.3


@pytest.mark.parametrize(("timeout", "error"), [(0.5, TimeoutError), ((0.5, 60), TimeoutError)])
@simulated
async def test_a_timeout_holds_while_queued(timeout, error):
    async with connected(throttle=Throttle(qps=0.1)) as (transport, sent):
        await transport.send(request())
        with pytest.raises(error, match=r"after 0\.5 s.*queued in the client.*ceiling of 0\.1"):
            await transport.send(request(timeout=timeout))
    assert (len(sent), now()) == (1, pytest.approx(0.51, abs=1e-4))


@settings(max_examples=40)
@given(
    qps=st.sampled_from([None, 100]),
    budget=st.sampled_from([None, 2, 30]),
    # In whole round trips, so that cancellations coincide with turns.
    cancels=st.lists(st.none() | st.integers(0, 12), min_size=40, max_size=60),
)
@simulated
async def test_cancellation_never_loses_a_slot_or_a_turn(qps, budget, cancels):
    budgets = [WriteBudget(writes_per_second=100, burst=budget)] if budget else []
    throttle = Throttle(qps=qps, burst=qps and 2)
    async with connected(throttle=throttle, write_budgets=budgets) as (transport, _):
        calls = [asyncio.create_task(transport.send(request())) for _ in cancels]
        for call, rounds in zip(calls, cancels, strict=True):
            if rounds is not None:
                asyncio.get_running_loop().call_later(rounds * 0.01, call.cancel)
        await asyncio.wait(calls)
        state = transport.statistics()
        assert (await transport.send(request())).ok
    assert all(call.result().ok for call, when in zip(calls, cancels, strict=True) if when is None)
    assert (state.throttle.in_flight, state.throttle.queued, state.writes.queued) == (0, 0, 0)
    assert now() < 0.7


def test_callers_come_and_go_under_uvloop():
    """Its clock counts whole milliseconds, so its timers fire early by the precise one."""
    uvloop = pytest.importorskip("uvloop")
    refusals = itertools.cycle([True, True, False])

    async def serve(request):
        await asyncio.sleep(0)
        return too_many("0") if next(refusals) else response()

    async def main():
        async with connected(serve, throttle=Throttle(qps=5000, burst=1)) as (transport, sent):
            calls = []
            for _ in range(3000):
                calls.append(asyncio.create_task(transport.send(request())))
                await asyncio.sleep(0)
            for call in calls:
                call.cancel()
            results = await asyncio.gather(*calls, return_exceptions=True)
            state = transport.statistics().throttle
        assert [each for each in results if isinstance(each, Exception)] == []
        assert (state.in_flight, state.queued) == (0, 0)
        assert state.refusals == sum(each.status == 429 for each in sent) > 0

    uvloop.run(main())


@pytest.mark.parametrize(
    ("throttle", "seats", "cause"),
    [(Throttle(qps=100), 100, "ceiling of 100"), (ADAPTIVE, 4, "429")],
)
@simulated
async def test_a_long_wait_logs_one_line_that_says_why(caplog, throttle, seats, cause):
    caplog.set_level(logging.INFO, "kcache")
    async with connected(Seats(seats), throttle=throttle) as (transport, _):
        await send_all(transport, 4)
        assert not caplog.messages
        await send_all(transport, 1000)
    [record] = caplog.records
    assert record.levelname == "WARNING"
    assert cause in record.getMessage()

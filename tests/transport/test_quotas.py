"""What the transport does for a quota, whatever the quota decides by."""

import asyncio

import pytest

import kcache
from kcache.transport.quotas import Quota, QuotaLimiter
from kcache.transport.statistics import QuotaStatistics
from tests.discovery.server import budgeted
from tests.transport.simulation import PODS, now, request, response, send_all, simulated, too_many

APPLY = {"content-type": "application/apply-patch+yaml"}


class OneASecond(Quota, QuotaLimiter):
    """Takes a second over each create, and records what it is told."""

    resource, namespace, max_queued = "pods", "a", 5

    def __init__(self):
        self.starts, self.outcomes = [], []

    def __str__(self):
        return "the quota"

    def start(self, informer, tasks):
        self.starts.append(informer)
        return self

    def covers(self, request):
        return request.body != "exempt"

    async def admit(self, request):
        await asyncio.sleep(1)

    def finished(self, request, response):
        self.outcomes.append(response and response.status)

    def cause(self):
        return "etcd is busy"

    def statistics(self):
        return QuotaStatistics(name=str(self))


@pytest.mark.parametrize(
    ("call", "is_held"),
    [
        (request(), True),
        (request("PATCH", f"{PODS}/web", headers=APPLY), True),
        (request("PATCH", f"{PODS}/web/status", headers=APPLY), False),
        (request("PATCH", f"{PODS}/web"), False),
        (request("PUT", f"{PODS}/web"), False),
        (request("DELETE"), False),
        (request(path=f"{PODS}/web/eviction"), False),
        (request(query=[("dryRun", "All")]), False),
        (request(path="/api/v1/namespaces/b/pods"), False),
        (request(path="/api/v1/namespaces/a/events"), False),
    ],
    ids=str,
)
@simulated
async def test_only_a_create_starts_a_quota_and_waits_for_it(call, is_held):
    quota = OneASecond()
    async with budgeted(quota, informer=print) as (transport, _):
        await transport.send(call)
    assert (now() > 1, quota.starts) == (is_held, [print] * is_held)


@simulated
async def test_creates_pass_one_at_a_time_and_those_that_it_does_not_count_overtake(caplog):
    quota = OneASecond()
    async with budgeted(quota, informer=print) as (transport, sent):
        calls = asyncio.gather(*(transport.send(request(body=n)) for n in [*range(5), "exempt"]))
        await asyncio.sleep(0.5)
        assert transport.statistics().writes.quotas == (
            QuotaStatistics(name="the quota", waiting=5),
        )
        with pytest.raises(kcache.WriteQueueFullError, match="the quota"):
            await transport.send(request())
        await calls
        writes = transport.statistics().writes
    assert [(each.body, round(at)) for each, at in sent] == [
        ("exempt", 0),
        *[(n, n + 1) for n in range(5)],
    ]
    assert (len(quota.starts), writes.delayed, writes.queued, writes.rejected) == (1, 5, 0, 1)
    [line] = caplog.messages
    assert "the quota: etcd is busy" in line


@simulated
async def test_it_hears_once_of_each_create_that_it_admitted():
    replies = [too_many("0"), response(201), response(409), ConnectionResetError()]

    async def serve(request):
        if isinstance(reply := replies.pop(0), Exception):
            raise reply
        return reply

    quota = OneASecond()
    async with budgeted(quota, serve=serve, informer=print) as (transport, _):
        await send_all(transport, 2)
        with pytest.raises(TimeoutError, match="waiting for the quota: etcd is busy"):
            await transport.send(request(timeout=0.5))
        with pytest.raises(ConnectionResetError):
            await transport.send(request())
    assert quota.outcomes == [201, 409, None]

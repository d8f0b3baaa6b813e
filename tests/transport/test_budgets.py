"""Write budgets and the accounting of writes. Times here are virtual, so they are exact."""

import asyncio
import dataclasses
import json

import pytest
from kubernetes_asyncio import client
from kubernetes_asyncio.client import V1ConfigMap, V1Node, V1Pod

import kcache
from kcache import WriteBudget
from tests.discovery.server import Server, budgeted
from tests.transport.simulation import (
    LEASE,
    PODS,
    busy_loop,
    now,
    request,
    response,
    send_all,
    simulated,
    too_many,
)

SECRETS = "/api/v1/namespaces/a/secrets"
ELSEWHERE = "/api/v1/namespaces/b/pods"
CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


def times(sent, path=""):
    return [at for each, at in sent if each.url.endswith(path)]


def assert_within(moments, rate, burst):
    for first, began in enumerate(moments):
        for count, ended in enumerate(moments[first:], 1):
            assert count <= burst + rate * (ended - began) + 0.01


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"writes_per_second": None}, ValueError, "needs writes_per_second"),
        ({"writes_per_second": 0}, ValueError, "writes_per_second"),
        ({"bytes_per_second": "1Mi"}, TypeError, "bytes_per_second"),
        ({"burst_bytes": 10}, ValueError, "without bytes_per_second"),
        ({"max_queued": 0}, ValueError, "max_queued"),
        ({"namespace": ""}, ValueError, "namespace"),
        ({"namespace": "Shop"}, ValueError, "namespace"),
        ({"resource": ""}, ValueError, "empty"),
        ({"resource": 50}, TypeError, "model class"),
        ({"resource": dict}, TypeError, "not a kubernetes-asyncio model"),
    ],
)
def test_bad_settings_are_named(options, error, words):
    with pytest.raises(error, match=words):
        WriteBudget(**{"writes_per_second": 1} | options)


@pytest.mark.parametrize(("burst", "at_once"), [(None, 10), (1, 1), (25, 25)])
@simulated
async def test_excess_writes_wait_in_order(burst, at_once):
    async with budgeted(WriteBudget(V1Pod, writes_per_second=10, burst=burst)) as (transport, sent):
        await asyncio.gather(*(transport.send(request(body=n)) for n in range(40)))
        writes = transport.statistics().writes
    expected = [max(0, (n + 1 - at_once) / 10) for n in range(40)]
    assert [each.body for each, _ in sent] == list(range(40))
    assert times(sent) == pytest.approx(expected, abs=0.02)
    assert (writes.delayed, writes.queued) == (40 - at_once, 0)
    assert writes.seconds_waited == pytest.approx(sum(expected), abs=0.02)


@pytest.mark.parametrize(
    ("scope", "call", "is_held"),
    [
        ({}, request("DELETE", "/api/v1/nodes/n"), True),
        ({}, request("GET"), False),
        ({}, request("PUT", LEASE), False),
        ({}, request(query=[("dryRun", "All")]), False),
        ({}, request("DELETE", body={"dryRun": ["All"]}), False),
        ({}, request("DELETE", query=[("dryRun", "All")], body={}), True),
        ({}, request(path="/apis/authorization.k8s.io/v1/subjectaccessreviews"), False),
        ({}, request(path=f"{PODS}/web/proxy/orders"), False),
        ({"resource": "leases"}, request("PUT", LEASE), True),
        ({"resource": "PO"}, request("PATCH", f"{PODS}/web/status"), True),
        ({"resource": V1Pod}, request(path=SECRETS), False),
        ({"resource": "events"}, request(path="/apis/events.k8s.io/v1/namespaces/a/events"), True),
        ({"resource": "widgets"}, request(path="/apis/example.com/v1beta1/widgets"), True),
        ({"namespace": "a"}, request(path=SECRETS), True),
        ({"namespace": "a"}, request(path=ELSEWHERE), False),
        ({"namespace": "a", "resource": V1Pod}, request(), True),
        ({"namespace": "a", "resource": V1Pod}, request(path=ELSEWHERE), False),
    ],
    ids=str,
)
@simulated
async def test_what_a_budget_covers(scope, call, is_held):
    async with budgeted(WriteBudget(**scope, writes_per_second=1)) as (transport, _):
        await asyncio.gather(transport.send(call), transport.send(call))
    assert (now() > 0.9) == is_held


@simulated
async def test_a_write_larger_than_the_burst_pays_in_full_and_keeps_its_place():
    sizes = [500, 3500, 10, 990]
    async with budgeted(WriteBudget(bytes_per_second=1000)) as (transport, sent):
        await asyncio.gather(*(transport.send(request(body=b"x" * size)) for size in sizes))
    assert [len(each.body) for each, _ in sent] == sizes
    assert times(sent) == pytest.approx([0, 3, 3.01, 4], abs=1e-3)


@simulated
async def test_overlapping_budgets_all_hold_and_a_narrow_one_holds_no_other_write():
    wide, narrow = WriteBudget(writes_per_second=20), WriteBudget(V1Pod, writes_per_second=2)
    async with budgeted(wide, narrow) as (transport, sent):
        await asyncio.gather(send_all(transport, 40), send_all(transport, 100, "POST", SECRETS))
    assert_within(times(sent), 20, 21)
    assert_within(times(sent, PODS), 2, 3)
    assert max(times(sent, SECRETS)) < 5
    assert max(times(sent, PODS)) < 19.1


@simulated
async def test_writes_held_by_overload_do_not_leave_all_at_once():
    async def serve(request):
        await asyncio.sleep(0.01)
        return too_many() if now() < 5 else response()

    async with budgeted(WriteBudget(writes_per_second=10), serve=serve) as (transport, sent):
        assert all(reply.ok for reply in await send_all(transport, 150))
    assert_within(times(sent), 10, 12)


@simulated
async def test_a_busy_event_loop_still_uses_the_whole_budget_and_holds_no_other_write():
    async with budgeted(WriteBudget(V1Pod, writes_per_second=500)) as (t, sent), busy_loop(0.01):
        pods = [t.send(request(body=number)) for number in range(2000)]
        await asyncio.gather(*pods, t.send(request(path=SECRETS)))
    assert [each.body for each, _ in sent if each.body is not None] == list(range(2000))
    assert 3 <= now() < 3.5
    assert times(sent, SECRETS)[0] < 0.3


@simulated
async def test_writes_keep_their_order_while_the_budget_is_being_resolved():
    async with budgeted(WriteBudget(V1Pod, writes_per_second=5)) as (t, sent), busy_loop(0.001):
        calls = []
        for number in range(50):
            calls.append(asyncio.create_task(t.send(request(body=number))))
            await asyncio.sleep(0)
        await asyncio.gather(*calls)
    assert [each.body for each, _ in sent] == list(range(50))


@simulated
async def test_a_full_queue_refuses_at_once_and_loses_nothing():
    async with budgeted(WriteBudget(writes_per_second=1, max_queued=3)) as (transport, sent):
        accepted = asyncio.create_task(send_all(transport, 4))
        await asyncio.sleep(0.1)
        with pytest.raises(kcache.WriteQueueFullError, match=r"not sent: 3 others .* max_queued"):
            await transport.send(request())
        writes = transport.statistics().writes
        assert (writes.queued, writes.rejected) == (3, 1)
        await accepted
        await transport.send(request())
    assert len(sent) == 5


@simulated
async def test_a_write_that_times_out_is_never_sent_and_spends_nothing(caplog):
    async with budgeted(WriteBudget(V1Pod, writes_per_second=0.1)) as (transport, sent):
        await transport.send(request())
        with pytest.raises(TimeoutError, match=r"budget of 0\.1 writes a second for V1Pod"):
            await transport.send(request(timeout=2))
        await transport.send(request())
    assert times(sent) == pytest.approx([0, 10], abs=0.02)
    [line] = caplog.messages
    assert "for V1Pod" in line


@pytest.mark.parametrize(
    ("scope", "words"),
    [
        ({"resource": "podz"}, "did you mean pods"),
        ({"resource": "gadgets"}, "ambiguous"),
        ({"resource": V1Node, "namespace": "a"}, "not in any namespace"),
    ],
)
@simulated
async def test_a_budget_that_cannot_apply_stops_writes_but_not_reads(scope, words):
    server = Server()
    async with budgeted(WriteBudget(**scope, writes_per_second=1), server=server) as (t, sent):
        calls = (t.send(request()) for _ in range(100))
        for error in await asyncio.gather(*calls, return_exceptions=True):
            assert isinstance(error, kcache.WriteBudgetError)
            assert words in str(error)
        assert not sent
        assert len(server.seen) <= 5
        assert (await t.send(request("GET"))).ok
        assert (await t.send(request("PUT", LEASE))).ok


@simulated
async def test_a_budget_may_name_a_crd_that_the_client_is_about_to_create():
    server = Server()
    budgets = [WriteBudget(name, writes_per_second=1) for name in ("things.new.io", "crd")]
    async with budgeted(*budgets, server=server) as (transport, sent):
        await transport.send(request(path=CRDS))
        await transport.send(request(path=CRDS))
        server.add("new.io/v1", "Thing")
        await send_all(transport, 2, "POST", "/apis/new.io/v1/things")
    assert times(sent) == pytest.approx([0, 1, 1, 2], abs=0.05)


@simulated
async def test_accepted_writes_are_counted_by_resource_and_namespace():
    async def serve(request):
        return response(409) if request.method == "PUT" else response(200, b"x" * 100)

    async with budgeted(serve=serve) as (transport, _):
        await transport.send(request(body=b"12345"))
        await transport.send(request("PATCH", f"{ELSEWHERE}/web", body={"a": "é"}))
        await transport.send(request("DELETE", f"{CRDS}/x"))
        await transport.send(request("PUT", body=b"refused"))
        await transport.send(request(body=b"tried", query=[("dryRun", "All")]))
        writes = json.loads(json.dumps(dataclasses.asdict(transport.statistics())))["writes"]

    def rows(table):
        return {name: tuple(cost.values()) for name, cost in table.items()}

    assert writes["total"] == {"writes": 3, "bytes": 20, "object_bytes": 200}
    assert rows(writes["by_namespace"]) == {"a": (1, 5, 100), "b": (1, 15, 100), "": (1, 0, 0)}
    assert rows(writes["by_resource"]) == {
        "pods": (2, 20, 200),
        "customresourcedefinitions.apiextensions.k8s.io": (1, 0, 0),
    }


@simulated
async def test_the_tables_of_writes_are_bounded():
    async with budgeted() as (transport, _):
        for number in range(1100):
            await transport.send(request(path=f"/api/v1/namespaces/n{number}/pods"))
        table = transport.statistics().writes.by_namespace
    assert (len(table), table["(other)"].writes) == (1001, 100)


async def test_a_budget_holds_drop_in_writes(cluster, namespace):
    budget = WriteBudget(V1ConfigMap, writes_per_second=1e-6, burst=2)
    async with kcache.ApiClient(cluster.configuration, write_budgets=[budget]) as api:
        v1 = client.CoreV1Api(api)
        for name in "ab":
            await v1.create_namespaced_config_map(namespace, {"metadata": {"name": name}})
        with pytest.raises(TimeoutError, match="write budget"):
            await v1.delete_namespaced_config_map("a", namespace, _request_timeout=0.05)
        await v1.create_namespaced_secret(namespace, {"metadata": {"name": "a"}})
        assert (await v1.read_namespaced_config_map("a", namespace)).metadata.name == "a"
        assert api.statistics().writes.by_namespace[namespace].writes == 3

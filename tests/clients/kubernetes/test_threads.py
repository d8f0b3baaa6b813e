"""One client among many threads, and the ways in which a wait ends."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import prometheus_client
import pytest
import urllib3
from kubernetes import client, watch

import kcache
from tests.clients.kubernetes.support import VERSION, change, read, until


def test_a_thread_reads_what_another_has_written(api, v1, server):
    server.faults.delay_watches(0.01)
    with ThreadPoolExecutor(4) as writers, ThreadPoolExecutor(4) as readers:

        def write_then_read(number):
            v1.patch_namespaced_config_map("a", "default", {"data": {f"k{number}": ""}})
            return f"k{number}" in readers.submit(read, api).result().data

        assert all(writers.map(write_then_read, range(24)))


def test_a_call_works_inside_an_event_loop(api, v1):
    async def program():
        v1.patch_namespaced_config_map("a", "default", {"data": {"v": "1"}})
        api.wait_caught_up()
        return read(api).data["v"]

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(asyncio.run, program()).result() == "1"
    assert api.statistics().hits == 1


def test_a_call_that_hangs_holds_up_no_hit(api, v1, server):
    with ThreadPoolExecutor(1) as pool, server.faults.hang(resource="nodes"):
        hanging = pool.submit(v1.list_node)
        until(lambda: server.requests.matching(resource="nodes"))
        assert read(api).metadata.name == "a"
    assert hanging.result().items == []


def test_async_req_keeps_the_callers_choice_of_live(api):
    assert read(api, async_req=True).get(60).metadata.name == "a"
    with kcache.live():
        pending = read(api, async_req=True)
    assert pending.get(60).metadata.name == "a"
    assert (api.statistics().hits, api.statistics().live_reads) == (1, {"bypassed": 1})


def test_another_thread_can_stop_a_served_watch(v1, server):
    watcher, seen = watch.Watch(), []

    def follow():
        for event in watcher.stream(v1.list_namespaced_config_map, "default"):
            seen.append(event["object"].data["v"])

    with ThreadPoolExecutor(1) as pool:
        following = pool.submit(follow)
        until(lambda: seen)
        assert len(server.watches) == 1
        watcher.stop()
        if not hasattr(watcher, "_resp"):  # Older versions only look after the next event.
            change(server, 1)
        # As with the server, from which the stock code cuts its own connection.
        with contextlib.suppress(urllib3.exceptions.ProtocolError):
            following.result(60)
    assert seen[0] == "0"


def test_a_dropped_served_watch_ends(api, v1):
    response = v1.list_namespaced_config_map("default", watch=True, _preload_content=False)
    assert api.statistics().informers[0].served_watches == 1
    del response
    read(api)  # Before 37, the client keeps its last response.
    until(lambda: not api.statistics().informers[0].served_watches)


def test_closing_ends_waits_and_watches(connect, server, new_threads):
    server.faults.hang(resource="secrets")
    api = connect(cache=["configmaps", "secrets"])
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client.CoreV1Api(api).list_namespaced_secret, "default")
        until(lambda: server.requests.matching(resource="secrets") and read(api))
        api.close()
        assert not new_threads()
        with pytest.raises(kcache.UsageError, match="closed"):
            waiting.result(60)
    until(lambda: not server.watches)


def test_a_closed_client_still_calls_the_server_as_a_stock_one_does(api, server):
    api.close()
    change(server, 1)
    assert read(api).data["v"] == "1"
    with pytest.raises(kcache.UsageError, match="closed"):
        api.lister(client.V1ConfigMap)


# Before 36, the stock code ignores a total that is no integer.
@pytest.mark.parametrize("timeout", [0.05 if VERSION >= 36 else 1, (5, 0.05)])
def test_a_timeout_is_urllib3s(connect, server, timeout):
    v1 = client.CoreV1Api(connect(cache=None, retries=0))
    server.faults.hang(resource="nodes")
    with pytest.raises(urllib3.exceptions.MaxRetryError) as caught:
        v1.list_node(_request_timeout=timeout)
    assert isinstance(caught.value.reason, urllib3.exceptions.ReadTimeoutError)
    with pytest.raises(urllib3.exceptions.ReadTimeoutError):
        v1.create_node({"metadata": {"name": "a"}}, _request_timeout=timeout)


def test_the_timeout_of_a_served_watch_limits_each_silence(v1):
    events = watch.Watch().stream(
        v1.list_namespaced_config_map, "default", _request_timeout=(5, 0.2)
    )
    assert next(events)["type"] == "ADDED"
    with pytest.raises(urllib3.exceptions.ReadTimeoutError):
        next(events)


def test_threads_share_a_write_budget_and_show_in_the_metrics(connect):
    api = connect(write_budgets=[kcache.WriteBudget(writes_per_second=100, burst=1)])
    patch = client.CoreV1Api(api).patch_namespaced_config_map
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: patch("a", "default", {"data": {f"k{n}": ""}}), range(16)))
    api.wait_caught_up()
    assert len(read(api).data) == 17
    assert api.statistics().writes.delayed > 0
    registry = prometheus_client.CollectorRegistry()
    registry.register(kcache.metrics.Collector(api))
    assert b"configmaps" in prometheus_client.generate_latest(registry)

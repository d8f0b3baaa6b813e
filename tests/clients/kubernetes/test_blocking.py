"""Listers, informers and discovery with plain methods."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from kubernetes.client import ApiException, V1ConfigMap, V1Pod

import kcache
from tests.clients.kubernetes.support import change, read, until


def test_a_lister(connect, server):
    api = connect(cache=None)
    with api.lister(V1ConfigMap, namespace="default") as maps:
        maps.add_index("value", lambda each: each.data["v"])
        assert maps.synced and maps.fresh and maps.resource.kind == "ConfigMap"
        assert maps.get("a") == read(api)
        assert isinstance(maps.get("a"), V1ConfigMap)
        change(server, 1)
        api.wait_caught_up()
        assert maps.list() == maps.by_index("value", "1") == [maps.by_key["default/a"]]
        assert [each.objects for each in maps.statistics()] == [1]
    until(lambda: not server.watches)
    with pytest.raises(kcache.UsageError):
        maps.list()


def test_a_lister_can_be_read_while_it_changes(api, v1):
    maps, done = api.lister(V1ConfigMap), threading.Event()

    def keep_reading():
        while not done.wait(0.0001):
            assert "a" in [each.metadata.name for each in maps.list("default")]
            assert "default/a" in list(maps.by_key)

    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(keep_reading) for _ in range(2)]
        try:
            for number in range(30):
                v1.create_namespaced_config_map("default", {"metadata": {"name": f"m{number}"}})
            api.wait_caught_up()
        finally:
            done.set()
        assert [each.result() for each in readers] == [None, None]
    assert len(maps.list("default")) == 31


def test_a_refusal_is_the_librarys_exception(connect, server):
    server.faults.deny(resource="pods")
    with pytest.raises(ApiException) as caught:
        connect(cache=None).lister(V1Pod)
    assert caught.value.status == 403


def test_a_blocked_handler_stalls_neither_the_watch_nor_other_handlers(api, server):
    informer, release, slow, quick = api.informer(V1ConfigMap), threading.Event(), [], queue.Queue()
    blocked = informer.add_handler(
        on_add=lambda each: release.wait(), on_update=lambda each: slow.append(each.data["v"])
    )
    informer.add_handler(on_update=lambda each: quick.put(each.data["v"])).wait_idle()
    until(lambda: blocked.backlog)
    change(server, 1)
    assert (quick.get(timeout=60), read(api).data["v"], slow) == ("1", "1", [])
    release.set()
    blocked.wait_idle()
    assert slow == ["1"]


def test_a_handler_may_use_the_client_and_close_it(api, v1, server):
    seen = queue.Queue()

    def handle(added):
        v1.patch_namespaced_config_map(added.metadata.name, "default", {"data": {"v": "handled"}})
        value = read(api).data["v"]
        api.close()
        seen.put(value)

    api.informer(V1ConfigMap, namespace="default").add_handler(on_add=handle)
    assert seen.get(timeout=60) == "handled"


def test_events_end_when_another_thread_closes_them(api, server):
    events, seen = api.informer(V1ConfigMap).events(namespace="default"), queue.Queue()
    with ThreadPoolExecutor(1) as pool, events:
        loop = pool.submit(lambda: [seen.put(event.type) for event in events])
        assert seen.get(timeout=60) == "ADDED"
        change(server, 1)
        assert seen.get(timeout=60) == "MODIFIED"
    assert len(loop.result()) == 2


def test_an_async_handler_is_refused(api):
    async def handle(each):
        pass

    with pytest.raises(TypeError, match="not async"):
        api.informer(V1ConfigMap).add_handler(on_add=handle)


def test_discovery(connect):
    discovery = connect(cache=None).discovery
    assert discovery.resolve("po") == discovery.resolve(V1Pod)
    assert discovery.resolve("po") in discovery.resources(category="all")
    discovery.refresh()
    assert discovery.unavailable() == []

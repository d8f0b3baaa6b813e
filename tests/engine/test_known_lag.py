"""No cache answers while kcache can know that it may lag. Any other client counts as a sibling."""

import asyncio
import functools
import socket
import subprocess
import time
from pathlib import Path

import pytest
from kubernetes_asyncio import client
from kubernetes_asyncio.client.exceptions import ApiException

import kcache
from kcache.engine import heartbeat, other_writers
from kcache.processes.folder import runtime_folder
from kcache.util import clock
from tests.population import send
from tests.support import CRDS, config_map, create_crd, new_group, until, widget


@pytest.fixture
async def api(connect, other, namespace, proxy):
    for name in "ab":
        await other.create_namespaced_config_map(namespace, config_map(name, {"l": name}, v="0"))
    api = connect(cache=[kcache.Cached("configmaps", namespace=namespace)])
    await api.wait_synced()
    await until(lambda: proxy.watches)
    return api


@pytest.fixture
def read(api, namespace):
    async def read(name="a"):
        found = await client.CoreV1Api(api).read_namespaced_config_map(name, namespace)
        return found.data["v"]

    return read


@pytest.fixture
def put(other, namespace):
    async def put(value, name="a", by=other):
        await by.patch_namespaced_config_map(name, namespace, {"data": {"v": value}})

    return put


@pytest.fixture
async def sibling(connect):
    return client.CoreV1Api(connect(cache=None))


async def is_hit(api, read):
    hits = api.statistics().hits
    await read()
    return api.statistics().hits > hits


async def test_after_a_child_each_query_is_live_once(api, read, put, proxy):
    with proxy.faults.hold_watches():
        await put("1")
        subprocess.run(["true"], check=True)  # noqa: ASYNC221
        assert [await read(), await read(), await read("b"), await read("b")] == [*"1100"]
    assert api.statistics().live_reads["child"] == 2
    await until(lambda: is_hit(api, read))


async def test_a_list_after_a_child_clears_the_objects_in_it(api, read, namespace):
    subprocess.run(["true"], check=True)  # noqa: ASYNC221
    await client.CoreV1Api(api).list_namespaced_config_map(namespace)
    assert await is_hit(api, read)


async def test_a_siblings_writes_are_read_back(api, read, put, sibling, proxy, namespace):
    v1 = client.CoreV1Api(api)
    with proxy.faults.hold_watches():
        await put("1", by=sibling)
        assert await is_hit(api, functools.partial(read, "b"))
        assert await read() == "1"
        await sibling.delete_namespaced_config_map("b", namespace)
        with pytest.raises(ApiException, match="404"):
            await read("b")
        await sibling.create_namespaced_config_map(namespace, {"metadata": {"generateName": "c"}})
        assert len((await v1.list_namespaced_config_map(namespace)).items) == 2
        await sibling.delete_collection_namespaced_config_map(namespace)
        assert (await v1.list_namespaced_config_map(namespace)).items == []


@pytest.mark.usefixtures("api")
async def test_a_siblings_write_into_a_selector_is_read_back(connect, sibling, proxy, namespace):
    api = connect(cache=[kcache.Cached("configmaps", namespace=namespace, label_selector="l=a")])
    await api.wait_synced()
    with proxy.faults.hold_watches():
        labels = {"metadata": {"labels": {"l": "a"}}}
        await sibling.patch_namespaced_config_map("b", namespace, labels)
        v1 = client.CoreV1Api(api)
        assert (
            len((await v1.list_namespaced_config_map(namespace, label_selector="l=a")).items) == 2
        )


async def test_a_write_with_no_outcome_keeps_its_name_live_for_a_while(
    api, read, put, sibling, proxy, monkeypatch
):
    monkeypatch.setattr(other_writers, "LONGEST_WRITE", 2)
    with proxy.faults.hold_watches(), proxy.faults.hang(applied=True, verb="patch"):
        writing = asyncio.create_task(put("1", by=sibling))

        async def is_seen():
            return await read() == "1"

        await until(is_seen)
        assert "sibling" in api.statistics().live_reads
        assert await is_hit(api, functools.partial(read, "b"))
        proxy.faults.clear()
    await until(lambda: is_hit(api, read))
    writing.cancel()
    await asyncio.wait([writing])


async def test_the_journal_holds_no_content_or_credential(sibling, namespace):
    await sibling.create_namespaced_config_map(namespace, config_map("a", {"l": "shh"}, v="shh"))
    text = Path(runtime_folder(), "writes").read_text()  # noqa: ASYNC240
    assert f'"namespace":"{namespace}","name":"a","state":"changed"' in text
    assert not any(word in text for word in ("shh", "Bearer", "admin", "127.0.0.1"))


async def test_with_nowhere_for_the_journal_automatic_caching_is_off(
    connect, namespace, tmp_path, monkeypatch, capsys
):
    (file := tmp_path / "file").touch()
    monkeypatch.setenv("KCACHE_RUNTIME_DIR", str(file))
    connect()
    api = connect(cache=kcache.Auto(after_reads=1))
    for _ in range(30):
        await client.CoreV1Api(api).list_namespaced_config_map(namespace)
    assert api.statistics().informers == ()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("kcache: automatic caching is off: cannot make a private folder in")


async def test_the_first_read_after_a_blocked_loop_shows_what_is_in_the_socket(
    fake_apiserver, kcache_client
):
    made = config_map("a", v="0") | {"apiVersion": "v1", "kind": "ConfigMap"}
    fake_apiserver.objects.create(made)
    lister = await kcache_client.lister("configmaps")
    await until(lambda: fake_apiserver.watches)
    for number in range(1, 4):
        fake_apiserver.objects.create(made | {"metadata": {"name": f"n{number}"}})
        time.sleep(0.3)  # noqa: ASYNC251 (the pause is what is tested)
        assert len(lister.list()) == number
        found = await client.CoreV1Api(kcache_client).list_namespaced_config_map("default")
        assert len(found.items) == number + 1
    assert kcache_client.statistics().hits == 3


async def test_after_a_long_pause_each_query_is_live_once(api, read, monkeypatch):
    now = clock.now
    monkeypatch.setattr(clock, "now", lambda: now() + heartbeat.LONGEST_PAUSE + 1)
    await read()
    assert api.statistics().live_reads == {"gap": 1}
    assert await is_hit(api, read)


async def test_reads_and_watches_go_live_while_the_watch_is_not_open(
    api, read, put, proxy, namespace
):
    v1 = client.CoreV1Api(api)
    served = await v1.list_namespaced_config_map(namespace, watch=True, _preload_content=False)
    with proxy.faults.respond(503, times=None, verb="watch"):
        proxy.faults.cut_watches()
        await until(lambda: api.statistics().informers[0].served_watches == 0)
        await put("1")
        assert await read() == "1"
        assert api.statistics().ready
    served.close()
    await until(lambda: is_hit(api, read))


async def test_only_a_cache_that_is_read_pays_for_the_shorter_bound(
    connect, proxy, namespace, monkeypatch
):
    def seconds():
        return [int(each.query["timeoutSeconds"]) for each in proxy.seen("watch", "configmaps")]

    api, now = connect(), clock.now
    await api.lister("configmaps", namespace=namespace)
    await until(lambda: proxy.watches)
    assert min(seconds()) > 60
    monkeypatch.setattr(heartbeat, "LONGEST_PAUSE", 1000)
    monkeypatch.setattr(clock, "now", lambda: now() + 31)
    read = functools.partial(client.CoreV1Api(api).list_namespaced_config_map, namespace)
    await read()
    assert (api.statistics().live_reads, api.statistics().ready) == ({"stale": 1}, True)
    await until(lambda: is_hit(api, read))
    assert seconds()[-1] < 30


@pytest.mark.usefixtures("read")
async def test_a_watch_notices_dropped_packets_within_10_seconds(api):
    connector = api.rest_client.pool_manager.connector
    (watching,) = [each.transport.get_extra_info("socket") for each in connector._acquired]
    options = socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT
    idle, interval, count = (watching.getsockopt(socket.IPPROTO_TCP, each) for each in options)
    assert watching.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert idle + interval * count < 10


async def test_a_custom_resource_is_listed_again_when_its_watch_ends_early(connect, stock, proxy):
    await create_crd(stock, group := new_group())
    api = connect(cache=[f"widgets.{group}"], max_staleness=6)
    await api.wait_synced()
    await until(lambda: api.statistics().informers[0].staleness > 1)
    proxy.faults.end_watches()
    await until(lambda: api.statistics().informers[0].lists == 2)


async def test_a_default_that_a_crd_gains_shows(control_plane):
    async with client.ApiClient(control_plane.configuration) as stock:
        await create_crd(stock, group := new_group())
        where = group, "v1", "default", "widgets"
        await client.CustomObjectsApi(stock).create_namespaced_custom_object(
            *where, widget(group, "a")
        )
        options = {"cache": [f"widgets.{group}"], "max_staleness": 10}
        async with kcache.ApiClient(control_plane.configuration, **options) as api:
            await api.wait_synced()
            definition = await send(stock, "GET", f"{CRDS}/widgets.{group}")
            schema = definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
            schema["properties"]["spec"]["properties"]["color"]["default"] = "red"
            await send(stock, "PUT", f"{CRDS}/widgets.{group}", definition)

            async def has_default():
                found = await client.CustomObjectsApi(api).get_namespaced_custom_object(*where, "a")
                return found["spec"] == {"color": "red"}

            await until(has_default)


async def test_a_list_of_events_at_version_0_keeps_its_limit(connect, other, namespace):
    for name in "abc":
        event = {"metadata": {"name": name}, "involvedObject": {"namespace": namespace}}
        await other.create_namespaced_event(namespace, event)
    v1 = client.CoreV1Api(api := connect(cache=[kcache.Cached("events", namespace=namespace)]))
    found = await v1.list_namespaced_event(namespace, resource_version="0", limit=1)
    assert (len(found.items), api.statistics().hits) == (1, 1)

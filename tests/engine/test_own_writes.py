"""After each kind of write, reads reflect it: live while the watch lags, then from the cache."""

import asyncio
import contextlib

import aiohttp
import pytest
from kubernetes_asyncio import client
from kubernetes_asyncio.client import ApiException, V1ConfigMap

import kcache
from tests.population import send
from tests.support import MERGE, config_map, is_list, names, pod, until

APPLY = "application/apply-patch+yaml"
ON = {"on": "1"}
HELD = ["example.com/held"]
DEPLOYMENT = {
    "metadata": {"name": "a", "labels": ON},
    "spec": {
        "selector": {"matchLabels": ON},
        "template": {"metadata": {"labels": ON}, "spec": pod("a")["spec"]},
    },
}
SERVICE = {"metadata": {"name": "a", "labels": ON}, "spec": {"ports": [{"port": 80}]}}
BINDING = {"metadata": {"name": "a"}, "target": {"kind": "Node", "name": "n"}}
EVICTION = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "a"}}
AT_ONCE = {"gracePeriodSeconds": 0}
PLAIN, FINALIZED = config_map("a", ON), config_map("a", ON, finalizers=HELD)
APPLIED = {"apiVersion": "v1", "kind": "ConfigMap"} | config_map("b", ON)
BOUND = pod("a", ON, nodeName="n")

# The resource, the object that exists, and requests as (method, path under the collection, body).
WRITES = {
    "create": ("configmaps", PLAIN, ("POST", "", config_map("b", ON))),
    "generate": (
        "configmaps",
        PLAIN,
        ("POST", "", {"metadata": {"generateName": "b", "labels": ON}}),
    ),
    "apply": ("configmaps", PLAIN, ("PATCH", "/b?fieldManager=test", APPLIED, APPLY)),
    "replace": ("configmaps", PLAIN, ("PUT", "/a", config_map("a", ON, v="2"))),
    "leave": ("configmaps", PLAIN, ("PUT", "/a", config_map("a"))),
    "enter": ("configmaps", config_map("a"), ("PUT", "/a", PLAIN)),
    "status": ("pods", BOUND, ("PATCH", "/a/status", {"status": {"phase": "Running"}}, MERGE)),
    "scale": ("deployments", DEPLOYMENT, ("PATCH", "/a/scale", {"spec": {"replicas": 3}}, MERGE)),
    "delete": ("configmaps", PLAIN, ("DELETE", "/a")),
    "delete service": ("services", SERVICE, ("DELETE", "/a")),
    "delete unscheduled": ("pods", pod("a", ON), ("DELETE", "/a")),
    "delete gracefully": ("pods", BOUND, ("DELETE", "/a")),
    "delete at once": ("pods", BOUND, ("DELETE", "/a"), ("DELETE", "/a", AT_ONCE)),
    "delete with finalizer": ("configmaps", FINALIZED, ("DELETE", "/a")),
    "last finalizer": (
        *("configmaps", FINALIZED, ("DELETE", "/a")),
        ("PATCH", "/a", {"metadata": {"finalizers": None}}, MERGE),
    ),
    "recreate": ("configmaps", PLAIN, ("DELETE", "/a"), ("POST", "", PLAIN)),
    "create and delete": (
        *("configmaps", PLAIN, ("POST", "", config_map("b", ON))),
        *(("DELETE", "/b"), ("DELETE", "/a")),
    ),
    "deletecollection": ("configmaps", PLAIN, ("DELETE", "")),
    "deletecollection of pods": ("pods", BOUND, ("DELETE", "")),
    "deletecollection at once": ("pods", BOUND, ("DELETE", "?gracePeriodSeconds=0")),
    "evict": ("pods", BOUND, ("POST", "/a/eviction", EVICTION)),
    "evict at once": (
        "pods",
        BOUND,
        ("POST", "/a/eviction", EVICTION | {"deleteOptions": AT_ONCE}),
    ),
    "bind": ("pods", pod("a", ON), ("POST", "/a/binding", BINDING)),
}


def collection(plural, namespace):
    root = "/apis/apps/v1" if plural == "deployments" else "/api/v1"
    return f"{root}/namespaces/{namespace}/{plural}"


async def items(api, path):
    return (await send(api, "GET", path))["items"]


async def is_hit(api, path, expected):
    hits = api.statistics().hits
    assert await items(api, path) == expected
    return api.statistics().hits > hits


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("selector", [None, "on"])
@pytest.mark.parametrize("write", WRITES)
async def test_every_write_is_read_back(connect, proxy, stock, namespace, write, selector):
    plural, existing, *requests = WRITES[write]
    base = collection(plural, namespace)
    path = f"{base}?labelSelector={selector or ''}"
    await send(stock, "POST", base, existing)
    api = connect(cache=[kcache.Cached(plural, namespace=namespace, label_selector=selector)])
    before = await items(api, path)
    hold = proxy.faults.hold_watches()
    for method, suffix, *body in requests:
        await send(api, method, base + suffix, *body)
    expected = await items(stock, path)
    assert expected != before
    # One event at a time, since the states in between must not show either.
    for _ in range(4):
        events = api.statistics().informers[0].events
        if await is_hit(api, path, expected):
            break
        hold.release()
        await until(lambda: api.statistics().informers[0].events > events)  # noqa: B023
    hold.lift()
    await until(lambda: is_hit(api, path, expected))


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize("write", WRITES)
async def test_a_healthy_watch_needs_no_extra_request(connect, proxy, stock, namespace, write):
    plural, existing, *requests = WRITES[write]
    base = collection(plural, namespace)
    await send(stock, "POST", base, existing)
    api = connect(cache=[kcache.Cached(plural, namespace=namespace)])
    await api.wait_synced()
    reads = len(proxy.seen("get", plural))
    for method, suffix, *body in requests:
        await send(api, method, base + suffix, *body)
    read = await items(api, base)
    assert read == await items(stock, base)
    assert (api.statistics().hits, len(proxy.seen("get", plural))) == (1, reads)


@pytest.fixture
async def api(connect, other, namespace):
    await other.create_namespaced_config_map(namespace, config_map("a", v="1"))
    api = connect(cache=[kcache.Cached(V1ConfigMap, namespace=namespace)])
    await api.wait_synced()
    return api


@pytest.fixture
def v1(api):
    return client.CoreV1Api(api)


async def test_writes_that_change_nothing_hold_no_read(api, v1, proxy, namespace):
    proxy.faults.hold_watches()
    await v1.patch_namespaced_config_map("a", namespace, {"data": {"v": "1"}})
    await v1.patch_namespaced_config_map("a", namespace, {"data": {"v": "2"}}, dry_run="All")
    await v1.create_namespaced_config_map(namespace, config_map("b"), dry_run="All")
    await v1.delete_namespaced_config_map("a", namespace, dry_run="All")
    await v1.delete_namespaced_config_map("a", namespace, body={"dryRun": ["All"]})
    with pytest.raises(ApiException, match="422"):
        await v1.create_namespaced_config_map(namespace, config_map("Not A Name"))
    assert names(await v1.list_namespaced_config_map(namespace)) == ["a"]
    assert api.statistics().hits == 1


async def test_a_write_holds_back_only_the_reads_that_it_concerns(api, v1, proxy, namespace):
    proxy.faults.hold_watches()
    await v1.create_namespaced_config_map(namespace, config_map("b"))
    await v1.read_namespaced_config_map("a", namespace)
    assert api.statistics().hits == 1


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("name", [{"name": "b"}, {"generateName": "b"}])
@pytest.mark.parametrize("how", ["lost", "cancelled"])
async def test_a_write_with_no_reply(api, v1, proxy, other, namespace, how, name):
    hold = proxy.faults.hold_watches()
    is_write = lambda each: each.method == "POST"  # noqa: E731
    proxy.faults.disconnect(applied=True, where=is_write) if how == "lost" else proxy.faults.hang(
        applied=True, times=1, where=is_write
    )
    write = asyncio.ensure_future(v1.create_namespaced_config_map(namespace, {"metadata": name}))

    async def is_applied():
        return len((await other.list_namespaced_config_map(namespace)).items) == 2

    await until(is_applied)
    if how == "cancelled":
        write.cancel()
    with pytest.raises((aiohttp.ClientError, asyncio.CancelledError)):
        await write
    assert len((await v1.list_namespaced_config_map(namespace)).items) == 2
    assert len(proxy.seen("create", "configmaps")) == 1
    hold.lift()
    path = collection("configmaps", namespace)
    expected = await items(other.api_client, path)
    await until(lambda: is_hit(api, path, expected))


@pytest.mark.usefixtures("patient")
async def test_a_write_that_never_arrived_is_settled_by_one_small_list(api, v1, proxy, namespace):
    proxy.faults.respond(502, body=b"Bad gateway", where=lambda each: each.method == "PUT")
    with pytest.raises(ApiException, match="502"):
        await v1.replace_namespaced_config_map("a", namespace, config_map("a", v="2"))
    assert (await v1.list_namespaced_config_map(namespace)).items[0].data == {"v": "1"}
    assert api.statistics().hits == 1
    assert proxy.seen("get", "configmaps")[-1].query == {"fieldSelector": "metadata.name=a"}


@pytest.mark.usefixtures("quick")
async def test_deleting_a_collection_shows_what_had_already_left_it(v1, proxy, other, namespace):
    proxy.faults.hold_watches()
    await other.delete_namespaced_config_map("a", namespace)
    await v1.delete_collection_namespaced_config_map(namespace, field_selector="metadata.name=a")
    assert not (await v1.list_namespaced_config_map(namespace)).items


@pytest.mark.usefixtures("quick")
async def test_retrying_a_conflict_reads_the_new_state(v1, proxy, other, namespace):
    proxy.faults.hold_watches()
    await other.patch_namespaced_config_map("a", namespace, {"data": {"v": "2"}})
    old = await v1.read_namespaced_config_map("a", namespace)
    with pytest.raises(ApiException, match="409"):
        await v1.replace_namespaced_config_map("a", namespace, old)
    assert (await v1.read_namespaced_config_map("a", namespace)).data == {"v": "2"}


@pytest.mark.usefixtures("patient")
async def test_steady_writing_leaves_reads_on_the_cache(api, v1, namespace):
    async def write(name):
        for version in range(15):
            await v1.create_namespaced_config_map(namespace, config_map(f"{name}-{version}"))
            await v1.patch_namespaced_config_map("a", namespace, {"data": {name: f"{version}"}})
            listed = await v1.list_namespaced_config_map(namespace)
            assert listed.items[0].data[name] == f"{version}"
            await v1.delete_namespaced_config_map(f"{name}-{version}", namespace)
            assert f"{name}-{version}" not in names(await v1.list_namespaced_config_map(namespace))

    await asyncio.gather(*map(write, "wxyz"))
    assert (api.statistics().hits, api.statistics().live_reads) == (120, {})


@pytest.mark.usefixtures("quick")
async def test_a_stuck_watch_is_replaced_by_a_relist(api, v1, proxy, namespace, monkeypatch):
    monkeypatch.setattr("kcache.informers.catch_up.STUCK_AFTER", 0.05)
    await until(lambda: proxy.watches)
    proxy.faults.silence_watches()
    await v1.create_namespaced_config_map(namespace, config_map("b"))
    path = collection("configmaps", namespace)
    expected = await items(api, path)
    await until(lambda: is_hit(api, path, expected))
    assert api.statistics().informers[0].lists <= 2


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("read", ["get", "list"])
async def test_a_live_read_is_not_followed_by_an_older_one(api, v1, proxy, other, namespace, read):
    async def look():
        if read == "list":
            return {
                m.metadata.name: m.data
                for m in (await v1.list_namespaced_config_map(namespace)).items
            }
        found = {}
        for name in "ab":
            with contextlib.suppress(ApiException):
                found[name] = (await v1.read_namespaced_config_map(name, namespace)).data
        return found

    hold = proxy.faults.hold_watches()
    await other.patch_namespaced_config_map("a", namespace, {"data": {"v": "2"}})
    await other.create_namespaced_config_map(namespace, config_map("b"))
    await other.delete_namespaced_config_map("b", namespace)
    with kcache.live():
        assert await look() == {"a": {"v": "2"}}
    for events in range(1, 4):
        assert await look() == {"a": {"v": "2"}}
        hold.release()
        await until(lambda: api.statistics().informers[0].events >= events)  # noqa: B023
    assert await look() == {"a": {"v": "2"}}
    assert api.statistics().hits


@pytest.mark.usefixtures("quick")
async def test_one_cache_is_not_followed_by_a_slower_one(connect, proxy, other, namespace):
    await other.create_namespaced_config_map(namespace, config_map("a", ON, v="1"))
    api = connect(cache=[kcache.Cached(V1ConfigMap, namespace=namespace), "auto"])
    await api.wait_synced()
    await until(lambda: proxy.watches)
    proxy.faults.silence_watches()
    await other.patch_namespaced_config_map("a", namespace, {"data": {"v": "2"}})
    await api.lister(V1ConfigMap, label_selector="on")
    v1 = client.CoreV1Api(api)
    options = {"label_selector": "on", "field_selector": f"metadata.namespace={namespace}"}
    assert (await v1.list_config_map_for_all_namespaces(**options)).items[0].data == {"v": "2"}
    assert api.statistics().hits == 1
    assert (await v1.list_namespaced_config_map(namespace)).items[0].data == {"v": "2"}


async def test_past_max_staleness_reads_go_live_and_share_a_request(
    connect, proxy, other, namespace
):
    api = connect(cache=[kcache.Cached(V1ConfigMap, namespace=namespace)], max_staleness=1)
    v1, lister = client.CoreV1Api(api), await api.lister(V1ConfigMap, namespace=namespace)
    proxy.faults.hold_watches()
    await other.create_namespaced_config_map(namespace, config_map("a"))
    await until(lambda: not lister.fresh)
    assert (lister.list(), api.statistics().ready) == ([], False)

    def is_ours(request):
        return is_list("configmaps")(request) and not request.query

    held = proxy.faults.hang(applied=True, times=1, where=is_ours)
    early = [asyncio.ensure_future(v1.list_namespaced_config_map(namespace)) for _ in range(10)]
    await until(lambda: held.waiting)
    early.pop().cancel()
    # This one began after a write, so the request under way is too old for it.
    await v1.create_namespaced_config_map(namespace, config_map("b"))
    assert names(await v1.list_namespaced_config_map(namespace)) == ["a", "b"]
    held.lift()
    results = await asyncio.gather(*early)
    assert [names(each) for each in results] == [["a"]] * 9
    assert results[0].items[0] is not results[1].items[0]
    assert sum(map(is_ours, proxy.requests)) == 2
    assert api.statistics().live_reads == {"stale": 11}

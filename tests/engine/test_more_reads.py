"""Pages, status, versions, metadata and custom fields: each is the server's answer, or live."""

import asyncio
import json
import time

import pytest
from kubernetes_asyncio import client
from kubernetes_asyncio.client import ApiException, V1ConfigMap, V1Pod

import kcache
from tests.population import send
from tests.support import config_map, create_crd, names, new_group, pod, until, widget

METADATA = "application/json;as=PartialObjectMetadata{};g=meta.k8s.io;v=v1"


@pytest.fixture
async def api(connect, other, namespace):
    for n, name in enumerate("abcde"):
        await other.create_namespaced_config_map(namespace, config_map(name, {"n": f"{n % 2}"}))
    api = connect(cache=[kcache.Cached(V1ConfigMap, namespace=namespace)])
    await api.wait_synced()
    return api


@pytest.fixture
def v1(api):
    return client.CoreV1Api(api)


@pytest.mark.parametrize("relist", [False, True])
@pytest.mark.parametrize("selector", [None, "n=0"])
async def test_pages_show_the_state_of_the_first(api, v1, other, namespace, selector, relist):
    expected = await other.list_namespaced_config_map(namespace, label_selector=selector)
    pages = [await v1.list_namespaced_config_map(namespace, limit=2, label_selector=selector)]
    await other.delete_namespaced_config_map("e", namespace)
    await other.replace_namespaced_config_map("d", namespace, config_map("d", {"n": "0"}))
    await other.create_namespaced_config_map(namespace, config_map("f", {"n": "0"}))
    await api.wait_caught_up()
    if relist:
        await api.informer(V1ConfigMap, namespace=namespace).relist()
    while token := pages[-1].metadata._continue:
        options = {"limit": 2, "label_selector": selector, "_continue": token}
        pages.append(await v1.list_namespaced_config_map(namespace, **options))
    assert [item for page in pages for item in page.items] == expected.items
    assert len({page.metadata.resource_version for page in pages}) == 1
    remaining = [page.metadata.remaining_item_count for page in pages]
    assert remaining == ([None, None] if selector else [3, 1, None])
    assert (api.statistics().hits, api.statistics().live_reads) == (len(pages), {})


async def test_a_token_of_the_cache_never_reaches_the_server(api, v1, namespace):
    first = await v1.list_namespaced_config_map(namespace, limit=2)
    rest = {"limit": 2, "_continue": first.metadata._continue}
    page = await v1.list_namespaced_config_map(namespace, resource_version="0", **rest)
    assert names(page) == ["c", "d"]
    for options in ({"pretty": "true"}, {"_headers": {"Impersonate-User": "bob"}}):
        with pytest.raises(ApiException, match="410"):
            await v1.list_namespaced_config_map(namespace, **rest, **options)
    assert api.statistics().live_reads == {}


@pytest.mark.parametrize("why", ["expired", "another client", "another list"])
async def test_a_token_that_cannot_be_honoured_is_gone(v1, connect, namespace, why, monkeypatch):
    token = (await v1.list_namespaced_config_map(namespace, limit=1)).metadata._continue
    if why == "expired":
        monkeypatch.setattr("kcache.util.clock.now", lambda: time.monotonic() + 301)
    elif why == "another client":
        v1 = client.CoreV1Api(connect())
    page = v1.list_namespaced_secret if why == "another list" else v1.list_namespaced_config_map
    with pytest.raises(ApiException) as caught:
        await page(namespace, _continue=token)
    assert (caught.value.status, json.loads(caught.value.body)["reason"]) == (410, "Expired")


async def test_the_servers_own_pages_stay_with_the_server(api, v1, namespace):
    with kcache.live():
        token = (await v1.list_namespaced_config_map(namespace, limit=2)).metadata._continue
    assert names(await v1.list_namespaced_config_map(namespace, _continue=token)) == list("cde")
    assert api.statistics().live_reads == {"bypassed": 1, "paging": 1}


async def test_a_version_is_honoured_once_the_cache_has_reached_it(
    api, v1, proxy, other, namespace
):
    hold = proxy.faults.hold_watches()
    made = await other.create_namespaced_config_map(namespace, config_map("f"))
    version = {"resource_version": made.metadata.resource_version}

    async def is_hit(**options):
        hits = api.statistics().hits
        listed = await v1.list_namespaced_config_map(namespace, **version, **options)
        assert "f" in names(listed)
        return api.statistics().hits > hits

    assert not await is_hit(resource_version_match="NotOlderThan")
    hold.lift()
    await api.wait_caught_up()
    assert await is_hit(resource_version_match="NotOlderThan")
    assert await is_hit()
    assert not await is_hit(resource_version_match="Exact")
    assert not await is_hit(limit=10)


@pytest.mark.parametrize("what", ["get", "list", "empty list"])
async def test_metadata_only_reads(api, stock, namespace, what):
    async def read(through):
        v1, headers = (
            client.CoreV1Api(through),
            {"Accept": METADATA.format("List" * (what != "get"))},
        )
        options = {"_headers": headers | {"traceparent": "00-1-2-01"}, "_preload_content": False}
        if what == "get":
            return await (await v1.read_namespaced_config_map("a", namespace, **options)).json()
        selector = "absent" if what == "empty list" else ""
        response = await v1.list_namespaced_config_map(
            namespace, label_selector=selector, **options
        )
        body = await response.json()
        del body["metadata"]["resourceVersion"]
        return body

    assert await read(api) == await read(stock)
    assert api.statistics().hits == 1


async def test_status_is_cached_and_other_subresources_are_counted(connect, other, namespace):
    await other.create_namespaced_pod(namespace, pod("a"))
    api = connect(cache=[kcache.Cached(each, namespace=namespace) for each in (V1Pod, V1ConfigMap)])
    v1 = client.CoreV1Api(api)
    expected = await other.read_namespaced_pod_status("a", namespace)
    assert await v1.read_namespaced_pod_status("a", namespace) == expected
    await v1.create_namespaced_config_map(namespace, config_map("a"))
    with pytest.raises(ApiException, match="404"):
        await send(api, "GET", f"/api/v1/namespaces/{namespace}/configmaps/a/status")
    assert (api.statistics().hits, api.statistics().live_reads) == (1, {"subresource": 1})


@pytest.mark.since(31, "selectableFields")
async def test_a_crds_selectable_fields(connect, stock, proxy, namespace):
    group = new_group()
    await create_crd(stock, group, selectable=[".spec.color"])
    path = f"/apis/{group}/v1/namespaces/{namespace}/widgets"
    for name, spec in {"a": {"color": "red"}, "b": {"color": "blue"}, "c": {"size": 1}}.items():
        await send(stock, "POST", path, widget(group, name, **spec))
    api = connect(cache=[f"widgets.{group}"])
    for selector in ("spec.color=red", "spec.color!=red", "spec.color="):
        query = f"{path}?fieldSelector={selector}"
        assert (await send(api, "GET", query))["items"] == (await send(stock, "GET", query))[
            "items"
        ]
    with pytest.raises(ApiException, match="400"):
        await send(api, "GET", f"{path}?fieldSelector=spec.size=1")
    assert (api.statistics().hits, api.statistics().live_reads) == (3, {"selector": 1})


async def test_a_loop_of_hits_lets_the_event_loop_run(v1, namespace):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.02):
            for _ in range(1_000_000):
                await v1.read_namespaced_config_map("a", namespace)


@pytest.mark.usefixtures("quick")
async def test_a_hung_shared_read_hangs_no_other(api, v1, proxy, namespace, monkeypatch):
    monkeypatch.setattr("kcache.engine.live.FOLLOWER_TIMEOUT", 0.02)
    monkeypatch.setattr("kcache.engine.live.JOIN_WITHIN", 0.1)
    proxy.faults.respond(403, body=b"no", times=None, verb="watch")
    await until(lambda: not proxy.faults.cut_watches() and not api.statistics().ready)
    fault = proxy.faults.hang(times=1, where=lambda each: each.path.endswith("/a"))
    hung = asyncio.ensure_future(v1.read_namespaced_config_map("a", namespace))
    await until(lambda: fault.hits)
    assert (await v1.read_namespaced_config_map("a", namespace)).metadata.name == "a"
    hung.cancel()

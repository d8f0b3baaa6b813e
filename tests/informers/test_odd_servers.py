"""Odd objects, errors that repeat, and watches that only look healthy."""

import asyncio
import json

import pytest
from kubernetes_asyncio import client
from kubernetes_asyncio.client import V1ConfigMap

import kcache
from tests.population import send
from tests.support import (
    CRDS,
    MERGE,
    Replay,
    config_map,
    create_crd,
    event,
    is_list,
    is_resuming,
    is_streaming_list,
    names,
    new_group,
    status,
    until,
    widget,
)

pytestmark = pytest.mark.usefixtures("quick")


def serve_list(proxy, *items, version="1", times=1):
    """The next list of ConfigMaps has these items, which are JSON text. Its watch stays quiet."""
    proxy.faults.respond(422, body=status(422, "Invalid"), where=is_streaming_list)
    proxy.faults.hang(where=is_resuming)
    head = json.dumps({"kind": "ConfigMapList", "metadata": {"resourceVersion": version}})[:-1]
    proxy.faults.respond(
        200,
        body=f'{head}, "items": [{",".join(items)}]}}'.encode(),
        times=times,
        where=is_list("configmaps"),
    )


def item(name, namespace, data="{}"):
    metadata = {"name": name, "namespace": namespace, "uid": name, "resourceVersion": "1"}
    return f'{{"metadata":{json.dumps(metadata)},"data":{data}}}'


@pytest.mark.parametrize(
    ("data", "held"),
    [
        (r'{"v":"cut \ud83d"}', ["odd", "plain"]),
        (None, ["plain"]),
    ],
    ids=["half a surrogate pair", "no name"],
)
async def test_one_odd_object_hides_no_other(connect, proxy, namespace, data, held):
    odd = item("odd", namespace, data) if data else '{"metadata":{}}'
    serve_list(proxy, odd, item("plain", namespace))
    api = connect(cache=[kcache.Cached(V1ConfigMap, namespace=namespace)])
    assert names((await api.lister(V1ConfigMap, namespace=namespace, raw=True)).list()) == held
    await client.CoreV1Api(api).list_namespaced_config_map(namespace)
    assert api.statistics().live_reads == {"unreadable": 1}


@pytest.mark.parametrize("depth", [900, 980, 10_000, 200_000])
async def test_a_deeply_nested_object_hides_no_other(connect, proxy, namespace, depth):
    """How deep Python can go depends on its version, and on how deep the caller's stack is."""
    serve_list(proxy, item("odd", namespace, "[" * depth + "]" * depth), item("plain", namespace))
    lister = await connect(cache=None).lister(V1ConfigMap, namespace=namespace, raw=True)

    def from_below(frames):
        return from_below(frames - 1) if frames else names(lister.list())

    assert from_below(200) == ["odd", "plain"]


@pytest.mark.parametrize(
    ("copies", "version", "message"),
    [(2, "1", "two objects named .*/twin"), (1, "", "no resourceVersion")],
)
async def test_a_list_that_cannot_be_cached_is_named(
    connect, proxy, namespace, copies, version, message
):
    serve_list(proxy, *[item("twin", namespace)] * copies, version=version, times=999)
    with pytest.raises(kcache.SyncError, match=message):
        await connect(cache=None).lister(V1ConfigMap, namespace=namespace)


@pytest.mark.parametrize(
    "odd", [{"code": "500"}, {"details": {"causes": ["busy"]}}, {"details": 1}]
)
async def test_a_malformed_error_event_is_only_an_error(follow, proxy, other, namespace, odd):
    it = await follow()
    proxy.faults.respond(200, body=event("ERROR", status(500, "x") | odd), where=is_resuming)
    proxy.faults.cut_watches()
    await other.create_namespaced_config_map(namespace, config_map("later"))
    await it.converges()
    assert it.health().lists == 1


async def test_a_version_that_keeps_failing_is_given_up_for_a_list(follow, proxy, other, namespace):
    it = await follow()
    proxy.faults.respond(
        200, body=event("ERROR", status(500, "InternalError")), times=None, where=is_resuming
    )
    proxy.faults.cut_watches()
    await other.create_namespaced_config_map(namespace, config_map("later"))
    await until(lambda: "later" in it.replay.objects)


async def test_watches_go_on_while_lists_are_turned_away(follow, proxy, other, namespace):
    it = await follow(retries=0)
    proxy.faults.respond(429, body=b"busy", times=None, where=lambda each: not is_resuming(each))
    relisting = asyncio.ensure_future(it.informer.relist())
    await until(lambda: it.replay.errors)
    await other.create_namespaced_config_map(namespace, config_map("later"))
    await until(lambda: "later" in it.replay.objects)
    relisting.cancel()


async def test_a_filtered_cache_asks_for_nothing_outside_its_selectors(connect, proxy, namespace):
    selector = "metadata.name!=x"
    api = connect(cache=None, max_staleness=2)
    await api.lister(V1ConfigMap, namespace=namespace, field_selector=selector)
    await until(lambda: any(each.query.get("limit") == "2" for each in proxy.requests))
    asked = proxy.seen("get", "configmaps") + proxy.seen("watch", "configmaps")
    assert all(selector in each.query["fieldSelector"] for each in asked)


async def test_watches_that_end_cleanly_prove_nothing_without_etcd(follow, proxy):
    it = await follow(max_staleness=1.6)
    fault = proxy.faults.respond(
        500, body=status(500, "etcd is away"), times=None, where=is_list("configmaps")
    )
    await until(lambda: not it.informer.fresh)
    assert it.health().staleness > 1.6
    assert "500" in it.health().last_error
    fault.lift()
    await until(lambda: it.informer.fresh)


async def test_a_watch_that_ends_on_time_without_its_events_is_found_out(
    follow, proxy, other, namespace
):
    it = await follow(max_staleness=2)
    proxy.faults.drop_events()
    await other.replace_namespaced_config_map("watched", namespace, config_map("watched", v="2"))
    await until(lambda: it.informer.get("watched").data == {"v": "2"})
    assert it.health().lists == 2


async def test_a_relist_runs_the_transform_again(connect, other, namespace):
    await other.create_namespaced_config_map(namespace, config_map("a"))
    extra = {"round": 1}
    options = {"namespace": namespace, "raw": True, "transform": lambda each: each | extra}
    async with connect(cache=None).informer(V1ConfigMap, **options) as informer:
        extra["round"] = 2
        await informer.relist()
        assert informer.get("a")["round"] == 2


async def test_an_informer_follows_its_name_to_a_new_version(connect, proxy, stock, namespace):
    group = new_group()
    await create_crd(stock, group)
    await send(
        stock, "POST", f"/apis/{group}/v1/namespaces/{namespace}/widgets", widget(group, "a")
    )
    informer = connect(cache=None).informer(f"widgets.{group}")
    replay = Replay(informer)
    await replay.subscription.wait_idle()
    (v1,) = (await send(stock, "GET", f"{CRDS}/widgets.{group}"))["spec"]["versions"]
    versions = [v1 | {"served": False}, v1 | {"name": "v2", "storage": False}]
    await send(stock, "PATCH", f"{CRDS}/widgets.{group}", {"spec": {"versions": versions}}, MERGE)

    def has_moved():
        proxy.faults.cut_watches()
        return informer.get("a", namespace)["apiVersion"] == f"{group}/v2"

    await until(has_moved)
    await replay.subscription.wait_idle()
    assert replay.events == [("ADDED", "a"), ("MODIFIED", "a")]

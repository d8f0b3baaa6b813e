"""Whatever goes wrong, the store returns to the server's state and handlers miss nothing."""

import asyncio
import json
import logging

import pytest
from kubernetes_asyncio import client
from kubernetes_asyncio.client import V1ConfigMap

import kcache
from kcache.informers.failures import Attempts
from kcache.testing import ControlPlane, FakeApiServer
from kcache.util.tasks import Signal
from tests.population import send
from tests.proxy import Proxy
from tests.support import (
    CRDS,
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


@pytest.mark.parametrize(
    "reply",
    [
        (410, status(410, "Expired")),
        (200, event("ERROR", status(410, "Expired"))),
        (
            504,
            status(504, "Timeout")
            | {"details": {"causes": [{"reason": "ResourceVersionTooLarge"}]}},
        ),
        (200, b"this is not JSON\n"),
    ],
    ids=["410", "410 in the stream", "too large", "garbage"],
)
async def test_a_relist_emits_exactly_the_difference(follow, proxy, other, namespace, reply):
    for name in ("same", "changed", "gone", "reborn"):
        await other.create_namespaced_config_map(namespace, config_map(name))
    it = await follow()
    hold = proxy.faults.hold_watches()
    await other.replace_namespaced_config_map("changed", namespace, config_map("changed", v="2"))
    for name in ("gone", "reborn"):
        await other.delete_namespaced_config_map(name, namespace)
    for name in ("new", "reborn"):
        await other.create_namespaced_config_map(namespace, config_map(name))
    proxy.faults.respond(reply[0], body=reply[1], where=is_resuming)
    proxy.faults.cut_watches()
    hold.lift()
    await it.converges()
    assert it.replay.events == [
        *[("DELETED", "gone"), ("MODIFIED", "changed"), ("ADDED", "new")],
        *[("DELETED", "reborn"), ("ADDED", "reborn")],
    ]
    assert it.health().lists == 2
    await it.informer.relist()
    await it.replay.subscription.wait_idle()
    assert (it.health().lists, len(it.replay.events)) == (3, 5)


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((429, b"Too many requests, please try again later."), "429: Too many requests"),
        ((502, b"<html>\n<h1>Bad gateway</h1>\n</html>"), "502: <html> <h1>Bad gateway"),
        ((403, json.dumps(status(403, "Forbidden"), indent=2).encode()), "403: from the test"),
        ((200, event("ERROR", status(500, "InternalError"))), "500: from the test"),
        ((200, b'{"type":"ADDED","object":{"data":{"k":"hush'), "cut inside an event"),
        ((200, b""), "ended as soon as it began"),
    ],
    ids=["429", "502", "403", "500 in the stream", "partial line", "empty"],
)
async def test_a_failed_watch_is_reported_and_resumed(
    follow, proxy, other, namespace, reply, message, caplog
):
    caplog.set_level(logging.DEBUG, "kcache")
    it = await follow()
    fault = proxy.faults.respond(reply[0], body=reply[1], times=3, where=is_resuming)
    proxy.faults.cut_watches()
    await other.create_namespaced_config_map(namespace, config_map("meanwhile"))
    await it.converges()
    assert (fault.hits, it.health().lists, it.health().errors) == (3, 1, 4)
    assert it.health().last_error is None
    assert message in str(it.replay.errors[-1])
    assert f"configmaps in namespace {namespace}" in str(it.replay.errors[-1])
    assert "hush" not in caplog.text


async def test_backoff_doubles_to_a_limit_and_resets(monkeypatch):
    monkeypatch.undo()
    now, delays = [0.0], []

    async def record(self, condition, timeout):
        delays.append(timeout)

    monkeypatch.setattr(Signal, "until", record)
    monkeypatch.setattr("kcache.util.clock.now", lambda: now[0])
    monkeypatch.setattr("random.uniform", lambda low, high: high)
    attempts = Attempts(Signal(), None)
    for pause in [1] * 8 + [121]:
        now[0] += pause
        attempts.failed(kcache.SyncError())
        await attempts.back_off()
    await attempts.back_off(at_least=40)
    assert delays == [0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 30, 30, 0.8, 50]


async def test_characters_split_between_chunks(follow, proxy, other, namespace):
    it = await follow()
    proxy.faults.fragment_watches(7)
    await other.create_namespaced_config_map(namespace, config_map("text", v="🐙é" * 20))
    await it.converges()
    assert it.informer.get("text").data == {"v": "🐙é" * 20}


async def test_only_a_bookmarks_version_is_used(follow, proxy):
    it = await follow()
    version = str(int(it.informer.get("watched").metadata.resource_version) + 1)
    mark = {
        "kind": "ConfigMap",
        "metadata": {"resourceVersion": version, "name": None},
        "data": None,
    }
    await client.CoreV1Api(it.api).create_namespace({"metadata": {"generateName": "later-"}})
    proxy.faults.respond(200, body=event("BOOKMARK", mark), where=is_resuming)
    proxy.faults.cut_watches()
    await until(lambda: version in [each.query.get("resourceVersion") for each in proxy.requests])
    assert (it.replay.events, it.health().lists) == ([], 1)


async def test_a_silent_watch_is_noticed_and_replaced(follow, proxy, other, namespace):
    it = await follow(max_staleness=1.5)
    proxy.faults.silence_watches()
    await other.create_namespaced_config_map(namespace, config_map("unheard"))
    await it.converges()
    assert it.health().lists == 1


async def test_a_quiet_cache_stays_fresh_for_one_small_list_a_watch(follow, proxy):
    it = await follow(max_staleness=2)
    lists, watches = len(proxy.seen("get", "configmaps")), it.health().watches
    await until(lambda: it.health().watches >= watches + 2)
    await until(lambda: it.informer.fresh)
    checkpoints = proxy.seen("get", "configmaps")[lists:]
    assert len(checkpoints) <= it.health().watches + it.health().errors
    assert {each.query["limit"] for each in checkpoints} <= {"1", "2"}
    assert all("PartialObjectMetadata" in each.headers["Accept"] for each in checkpoints)
    assert it.health().lists == 1


@pytest.mark.parametrize("trouble", ["refused", "failed", "stalled", "ignored"])
async def test_a_streaming_list_falls_back_to_pages(
    connect, proxy, other, namespace, trouble, monkeypatch
):
    monkeypatch.setattr("kcache.informers.list_fetcher.PAGE_SIZE", 2)
    for name in "abcde":
        await other.create_namespaced_config_map(namespace, config_map(name))
    phantom = {"metadata": {"name": "phantom", "namespace": namespace, "resourceVersion": "1"}}
    if trouble == "stalled":
        monkeypatch.setattr("kcache.informers.watch.QUEUE_TIMEOUT", 0.1)
        monkeypatch.setattr("kcache.informers.list_fetcher.STALL", 0.1)
        proxy.faults.hang(times=1, where=is_streaming_list)
    elif trouble == "refused":
        proxy.faults.respond(422, body=status(422, "Invalid"), where=is_streaming_list)
    else:
        last = (
            event("ERROR", status(500, "x")) if trouble == "failed" else event("MODIFIED", phantom)
        )
        proxy.faults.respond(200, body=event("ADDED", phantom) + last, where=is_streaming_list)
    lister = await connect(cache=None).lister(V1ConfigMap, namespace=namespace)
    assert names(lister.list()) == list("abcde")
    assert [each.query["limit"] for each in proxy.seen("get", "configmaps")] == ["2"] * 3


async def test_an_expired_page_token_starts_the_list_again(
    connect, proxy, other, namespace, monkeypatch
):
    monkeypatch.setattr("kcache.informers.list_fetcher.PAGE_SIZE", 2)
    for name in "abc":
        await other.create_namespaced_config_map(namespace, config_map(name))
    proxy.faults.respond(422, body=status(422, "Invalid"), where=is_streaming_list)
    proxy.faults.respond(
        410, body=status(410, "Expired"), times=None, where=lambda each: "continue" in each.query
    )
    informer = connect(cache=None).informer(V1ConfigMap, namespace=namespace)
    replay = Replay(informer)
    await replay.subscription.wait_idle()
    assert replay.events == [("ADDED", name) for name in "abc"]


async def test_waiting_for_a_first_sync_has_a_bound(connect, proxy, namespace):
    api = connect(cache=None)
    await api.discovery.resolve(V1ConfigMap)
    fault = proxy.faults.respond(
        503, body=b"down", times=None, where=lambda each: "configmaps" in each.path
    )
    informer = api.informer(V1ConfigMap, namespace=namespace)
    await until(lambda: informer.statistics()[0].errors)
    with pytest.raises(kcache.SyncTimeoutError, match=rf"configmaps in namespace {namespace}.*503"):
        await informer.wait_synced(0.01)
    assert not api.statistics().ready
    fault.lift()
    await informer.wait_synced()
    assert api.statistics().ready


async def test_a_deleted_crd_empties_the_cache_and_a_new_one_resumes_it(
    connect, proxy, stock, namespace
):
    group = new_group()
    path = f"/apis/{group}/v1/namespaces/{namespace}/widgets"
    informer = connect(cache=None).informer(f"widgets.{group}")
    replay = Replay(informer)
    with pytest.raises(kcache.UnknownResourceError):
        await informer.wait_synced()
    await create_crd(stock, group)
    await send(stock, "POST", path, widget(group, "old"))
    await until(lambda: replay.events == [("ADDED", "old")] and proxy.watches)
    proxy.faults.silence_watches()  # So that the deletes have to be inferred.
    await send(stock, "DELETE", f"{CRDS}/widgets.{group}")

    async def is_gone():
        crds = await send(stock, "GET", CRDS)
        return f"widgets.{group}" not in names(crds["items"])

    await until(is_gone)
    proxy.faults.cut_watches()
    await until(lambda: not replay.objects)
    assert not informer.fresh
    await create_crd(stock, group)
    await send(stock, "POST", path, widget(group, "new"))
    await until(lambda: len(replay.events) == 3)
    assert replay.events == [("ADDED", "old"), ("DELETED", "old"), ("ADDED", "new")]


async def test_a_stray_404_deletes_nothing(follow, proxy, other, namespace):
    it = await follow()
    fault = proxy.faults.respond(
        404, body=b"no route", times=3, where=lambda each: "configmaps" in each.path
    )
    proxy.faults.cut_watches()
    await until(lambda: fault.hits == 3 and it.health().lists == 2)
    assert it.replay.events == []


async def test_versions_that_went_backwards(connect, proxy, other, namespace, follow):
    for version in range(40):
        await other.create_namespaced_config_map(namespace, config_map(f"lost-{version}"))
    it = await follow()
    async with FakeApiServer() as restored, client.ApiClient(restored.configuration) as direct:
        v1 = client.CoreV1Api(direct)
        await v1.create_namespace({"metadata": {"name": namespace}})
        older = await v1.create_namespaced_config_map(namespace, config_map("restored"))
        assert int(older.metadata.resource_version) < int(it.replay.objects["watched"][1])
        proxy.turn_to(restored.configuration)
        it.api.configuration.api_key = restored.configuration.api_key
        proxy.faults.cut_watches()
        await until(lambda: list(it.replay.objects) == ["restored"])
        await v1.create_namespaced_config_map(namespace, config_map("next"))
        await until(lambda: list(it.replay.objects) == ["restored", "next"])
        assert not it.replay.faults


async def test_an_event_of_ten_megabytes(follow, proxy, namespace, monkeypatch):
    it = await follow()
    large = it.api.sanitize_for_serialization(it.informer.get("watched"))
    large["data"] = {"v": "x" * 10_000_000}
    proxy.faults.respond(200, body=event("MODIFIED", large), where=is_resuming)
    proxy.faults.cut_watches()
    await until(lambda: it.replay.events and proxy.watches)
    assert it.informer.get("watched").data == large["data"]
    monkeypatch.setattr("kcache.transport.lines.MAX_EVENT_BYTES", 1_000_000)
    proxy.faults.respond(200, body=event("MODIFIED", large), where=is_resuming)
    proxy.faults.cut_watches()
    await until(lambda: it.health().lists == 2)
    assert any(isinstance(error, kcache.EventTooLargeError) for error in it.replay.errors)


async def test_an_eager_task_factory_starts_none_of_our_tasks(fake_apiserver):
    loop, made, seen = asyncio.get_running_loop(), [], []

    def factory(loop, work, **options):
        made.append(asyncio.Task(work, loop=loop, **options))
        return made[-1]

    loop.set_task_factory(factory)
    try:
        async with kcache.ApiClient(fake_apiserver.configuration, discovery_cache=None) as api:
            await api.informer("namespaces").add_handler(on_add=seen.append).wait_idle()
    finally:
        loop.set_task_factory(None)
    assert seen
    assert not [task for task in made if task.get_name().startswith("kcache")]


async def test_a_program_that_cancels_every_task(connect, other, namespace):
    api = connect(cache=[kcache.Cached(V1ConfigMap, namespace=namespace)])
    informer = api.informer(V1ConfigMap, namespace=namespace)
    replay = Replay(informer)
    await informer.wait_synced()

    async def cancel_ours():
        ours = [task for task in asyncio.all_tasks() if task.get_name().startswith("kcache ")]
        assert ours
        for task in ours:
            task.cancel()
        await asyncio.wait(ours)

    await cancel_ours()
    await other.create_namespaced_config_map(namespace, config_map("a"))
    await until(lambda: informer.get("a") and replay.objects)
    await cancel_ours()
    await api.close()


@pytest.mark.real
async def test_an_apiserver_that_is_killed():
    async with (
        ControlPlane() as plane,
        kcache.ApiClient(plane.configuration, cache=None, discovery_cache=None) as api,
    ):
        v1 = client.CoreV1Api(api)
        informer = api.informer(V1ConfigMap, namespace="default")
        replay = Replay(informer)
        await informer.wait_synced()
        await v1.create_namespaced_config_map("default", config_map("before"))
        await until(lambda: replay.objects)
        await asyncio.to_thread(plane.restart_apiserver)
        await v1.create_namespaced_config_map("default", config_map("after"))
        await v1.delete_namespaced_config_map("before", "default")
        await until(lambda: list(replay.objects) == ["after"])
        assert replay.errors
        assert not replay.faults


@pytest.mark.real
async def test_a_real_streaming_list():
    """Without its watch cache, the server can stream a list on any etcd."""
    async with (
        ControlPlane(apiserver_flags=["--watch-cache=false"]) as plane,
        Proxy(plane.configuration) as proxy,
        kcache.ApiClient(proxy.configuration, cache=["cm"], discovery_cache=None) as api,
        client.ApiClient(plane.configuration) as stock,
    ):
        if int((await client.VersionApi(stock).get_code()).minor) < 34:
            pytest.skip("this server has no streaming lists")
        await client.CoreV1Api(stock).create_namespaced_config_map("default", config_map("a"))
        await api.wait_caught_up()
        await api.informer(V1ConfigMap).relist()
        cached = await client.CoreV1Api(api).list_config_map_for_all_namespaces()
        live = await client.CoreV1Api(stock).list_config_map_for_all_namespaces()
        assert cached.items == live.items
        assert not any(map(is_list("configmaps"), proxy.seen("get", "configmaps")))

"""A watch that a cache serves gives the events that the server's own gives."""

import asyncio
import contextlib
import json

import pytest
from kubernetes_asyncio import client
from kubernetes_asyncio.client import V1ConfigMap

import kcache
from kcache.informers.backfill import MOST_ATTEMPTS
from tests.support import config_map, status, until

METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"


class Lines:
    """The events of one watch, as dicts."""

    def __init__(self, response):
        self.response = response

    async def next(self):
        line = await self.response.content.readline()
        return json.loads(line) if line else None

    async def up_to(self, name):
        events = [await self.next()]
        while events[-1]["object"]["metadata"].get("name") != name:
            events.append(await self.next())
        return events


@pytest.fixture
async def watch(namespace):
    with contextlib.ExitStack() as stack:

        async def watch(api, **options):
            v1 = client.CoreV1Api(api)
            response = await v1.list_namespaced_config_map(
                namespace, watch=True, _preload_content=False, **options
            )
            stack.callback(response.close)
            return Lines(response)

        yield watch


@pytest.fixture
def put(other, namespace):
    async def put(name, labels=None, **data):
        body = config_map(name, labels, **data)
        try:
            made = await other.replace_namespaced_config_map(name, namespace, body)
        except client.ApiException:
            made = await other.create_namespaced_config_map(namespace, body)
        return made.metadata.resource_version

    return put


@pytest.fixture
async def api(connect, proxy, namespace, put):
    await put("old", {"on": "1"})
    api = connect(cache=[kcache.Cached(V1ConfigMap, namespace=namespace)])
    await api.wait_synced()
    await until(lambda: proxy.watches)
    return api


def is_replay(request):
    return request.query.get("timeoutSeconds") == "1"


async def churn(put, other, namespace):
    for labels in ({}, {"on": "1"}, {"on": "2"}, {}, {"on": "3"}):
        await put("a", labels)
    await other.delete_namespaced_config_map("a", namespace)
    await put("last", {"on": "1"})


@pytest.mark.parametrize("start", ["none", "any", "past", "ahead"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"label_selector": "on"},
        {"field_selector": "metadata.name!=old"},
        {"_headers": {"Accept": METADATA}},
    ],
    ids=["all", "label", "field", "metadata"],
)
async def test_the_same_stream(api, stock, proxy, other, namespace, watch, put, start, options):
    options = options | {"resource_version": {"any": "0"}.get(start)}
    hold = proxy.faults.hold_watches(where=lambda _: start == "ahead")
    version = await put("first", {"on": "1"})
    if start in ("past", "ahead"):
        options["resource_version"] = version
    await put("second", {"on": "1"})
    if start != "ahead":
        await api.wait_caught_up()
    watches = len(proxy.seen("watch", "configmaps"))
    served, real = await watch(api, **options), await watch(stock, **options)
    hold.lift()
    await churn(put, other, namespace)
    expected, got = await real.up_to("last"), await served.up_to("last")
    # The server sends the objects that exist already in no particular order.
    existing = 0 if start in ("past", "ahead") else 3 - ("field_selector" in options)
    expected[:existing] = sorted(expected[:existing], key=lambda e: e["object"]["metadata"]["name"])
    assert got == expected
    assert (api.statistics().watch_hits, len(proxy.seen("watch", "configmaps"))) == (1, watches)


async def test_many_watches_by_name_cost_the_server_one(api, proxy, watch, put):
    streams = [await watch(api, field_selector=f"metadata.name=m{n}") for n in range(200)]
    await put("m7")
    assert (await streams[7].next())["object"]["metadata"]["name"] == "m7"
    assert (len(proxy.watches), api.statistics().informers[0].served_watches) == (1, 200)
    for each in streams:
        each.response.close()
    await until(lambda: not api.statistics().informers[0].served_watches)


async def test_history_that_is_too_short_goes_to_the_server(
    api, watch, put, other, namespace, monkeypatch
):
    monkeypatch.setattr("kcache.informers.change_log.MOST_CHANGES", 2)
    version = await put("quiet")
    await churn(put, other, namespace)
    await api.wait_caught_up()
    assert len(await (await watch(api, resource_version=version)).up_to("last")) == 7
    assert api.statistics().live_watches == {"version": 1}
    by_name = await watch(api, resource_version=version, field_selector="metadata.name=quiet")
    await put("quiet", v="2")
    assert ((await by_name.next())["type"], api.statistics().watch_hits) == ("MODIFIED", 1)


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("trouble", ["relist", "refusal", "lag"])
async def test_the_server_takes_over_unnoticed(
    api, stock, proxy, other, namespace, watch, put, trouble, monkeypatch
):
    if trouble == "lag":
        monkeypatch.setattr("kcache.engine.watches.MOST_WAITING_CHANGES", 0)
    version = await put("first")
    options = {"resource_version": version, "label_selector": "on"}
    served, real = await watch(api, **options), await watch(stock, **options)
    await put("before", {"on": "1"})
    await api.wait_caught_up()
    if trouble != "lag":
        proxy.faults.silence_watches()
    await churn(put, other, namespace)
    if trouble == "relist":
        await api.informer(V1ConfigMap, namespace=namespace).relist()
    elif trouble == "refusal":
        proxy.faults.respond(
            403, body=b"no", times=None, where=lambda each: "labelSelector" not in each.query
        )
        proxy.faults.cut_watches()
    await until(lambda: not api.statistics().informers[0].served_watches)
    assert await served.up_to("last") == await real.up_to("last")


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("is_idle", [False, True])
async def test_the_cache_takes_a_watch_back_unnoticed(
    api, stock, proxy, other, namespace, watch, put, is_idle, monkeypatch
):
    monkeypatch.setattr("kcache.engine.watches.SECONDS_ON_SERVER", 0.01)
    options = {"resource_version": await put("first"), "label_selector": "on"}
    served, real = await watch(api, **options), await watch(stock, **options)
    with proxy.faults.respond(503, times=None, where=lambda r: "labelSelector" not in r.query):
        proxy.faults.cut_watches()
        await until(lambda: any("labelSelector" in each.query for each in proxy.watches))
        if not is_idle:
            await put("meanwhile", {"on": "1"})
    await until(lambda: api.statistics().informers[0].served_watches)
    await until(lambda: len(proxy.watches) == 1)
    await churn(put, other, namespace)
    assert await served.up_to("last") == await real.up_to("last")


async def test_a_new_watch_waits_while_the_cache_renews_its_own(
    api, proxy, namespace, watch, monkeypatch
):
    monkeypatch.setattr("kcache.engine.finder._RENEWAL_WAIT", 60)
    monkeypatch.setattr("kcache.consistency.freshness.UNWATCHED_SECONDS", 0.1)
    with proxy.faults.delay(0.5, verb="watch", times=1) as renewal:
        await api.informer(V1ConfigMap, namespace=namespace).relist()
        await until(lambda: renewal.hits)
        await asyncio.sleep(0.15)  # Until the gap is too long for a read.
        await watch(api)
    assert api.statistics().watch_hits == 1


@pytest.mark.parametrize("body", [status(403, "Forbidden"), b"no"])
async def test_a_refusal_of_the_takeover_is_an_error_event(api, proxy, namespace, watch, body):
    served = await watch(api, label_selector="absent")
    proxy.faults.respond(403, body=body, where=lambda each: "labelSelector" in each.query)
    await api.informer(V1ConfigMap, namespace=namespace).relist()
    event = await served.next()
    assert (event["type"], event["object"]["code"], await served.next()) == ("ERROR", 403, None)


async def test_a_bookmark_carries_on_past_other_objects(api, watch, put, monkeypatch):
    monkeypatch.setattr("kcache.engine.watches.BOOKMARK_INTERVAL", 0.01)
    version = await put("unrelated")
    await api.wait_caught_up()
    event = await (await watch(api, label_selector="absent", allow_watch_bookmarks=True)).next()
    assert (event["type"], event["object"]["kind"]) == ("BOOKMARK", "ConfigMap")
    assert int(event["object"]["metadata"]["resourceVersion"]) >= int(version)


async def test_the_callers_timeout_holds(api, watch):
    served = await watch(api, label_selector="absent", _request_timeout=0.05)
    with pytest.raises(TimeoutError):
        await served.next()


@pytest.mark.usefixtures("quick")
async def test_what_a_live_watch_has_shown_is_not_taken_back(api, proxy, namespace, watch, put):
    proxy.faults.silence_watches()
    with kcache.live():
        live = await watch(api, resource_version=await put("first"))
    await put("old", v="2")
    await live.up_to("old")
    read = await client.CoreV1Api(api).read_namespaced_config_map("old", namespace)
    assert read.data == {"v": "2"}


async def test_closing_the_client_ends_its_served_watches(api, watch):
    waiting = asyncio.ensure_future((await watch(api, label_selector="absent")).next())
    await asyncio.sleep(0)
    await api.close()
    assert await waiting is None


async def test_the_stream_ends_cleanly_when_its_resource_is_removed(api, proxy, watch, quick):
    stream = await watch(api)
    await stream.up_to("old")
    proxy.faults.respond(404, body=b"404 page not found", times=None, verb="watch")
    proxy.faults.cut_watches()
    assert await stream.next() is None


@pytest.mark.parametrize("selector", [None, "on"])
@pytest.mark.parametrize("first", ["added", "updated"])
async def test_watches_from_before_the_list_share_one_replay(
    connect, stock, proxy, other, namespace, watch, put, selector, first
):
    version = await put("a" if first == "updated" else "unrelated", {"on": "0"})
    await churn(put, other, namespace)
    api = connect(cache=[kcache.Cached(V1ConfigMap, namespace=namespace)])
    await api.wait_synced()
    options = {"resource_version": version, "label_selector": selector}
    served = await asyncio.gather(*(watch(api, **options) for _ in range(5)))
    await put("later", {"on": "1"})
    expected = await (await watch(stock, **options)).up_to("later")
    assert [await each.up_to("later") for each in served] == [expected] * 5
    # Whether the first update took the object out of the selector, only the server knows.
    assert api.statistics().watch_hits == (0 if selector and first == "updated" else 5)
    # A starved machine may have to try it again, but five watches never cost five replays.
    assert 1 <= sum(map(is_replay, proxy.seen("watch", "configmaps"))) <= MOST_ATTEMPTS < 5


@pytest.mark.parametrize(("cut_short", "hits"), [(1, 4), (None, 0)])
async def test_a_replay_that_ends_early_is_tried_again_but_not_for_ever(
    connect, proxy, other, namespace, watch, put, cut_short, hits
):
    version = await put("unrelated")
    await churn(put, other, namespace)
    api = connect(cache=[kcache.Cached(V1ConfigMap, namespace=namespace)])
    await api.wait_synced()
    proxy.faults.respond(200, body=b"", times=cut_short, verb="watch", where=is_replay)
    for _ in range(2):
        served = await asyncio.gather(*(watch(api, resource_version=version) for _ in range(2)))
        assert [len(await each.up_to("last")) for each in served] == [7, 7]
    assert api.statistics().watch_hits == hits
    assert sum(map(is_replay, proxy.seen("watch", "configmaps"))) <= MOST_ATTEMPTS

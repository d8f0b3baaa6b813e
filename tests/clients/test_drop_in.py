"""What the cache answers and what passes through, alike in every client library."""

import asyncio
import json
import logging

import pytest
from kubernetes_asyncio import client

import kcache
from tests.clients.support import needs
from tests.population import send
from tests.support import (
    config_map,
    create_crd,
    is_list,
    is_watch,
    names,
    new_group,
    status,
    until,
    widget,
)


@pytest.fixture
async def seeded(other, namespace):
    for name, labels in (("a", {"on": "1"}), ("b", {})):
        await other.create_namespaced_config_map(namespace, config_map(name, labels, v="1"))


@pytest.fixture
async def api(library, connect, seeded, namespace):
    api = connect(cache=[kcache.Cached(library.client.V1ConfigMap, namespace=namespace)])
    await library.run(api.wait_synced)
    # Or a header that a test then sets would reach the watch, and the cache would list again.
    await until(lambda: all(each.watching for each in api.statistics().informers))
    return api


@pytest.fixture
def v1(library, api):
    return library.face(api)


def reads(proxy):
    return len(proxy.seen("get", "configmaps"))


@pytest.mark.usefixtures("seeded")
async def test_a_hit_equals_what_the_stock_client_gives(library, connect, start, proxy, namespace):
    async def read_all(v1):
        listed = await v1.list_namespaced_config_map(namespace, label_selector="on")
        data = await library.raw(v1.read_namespaced_config_map, "b", namespace)
        return await v1.read_namespaced_config_map("a", namespace), listed.items, data

    expected = await read_all(library.face(connect(kind=library.client.ApiClient)))
    api, statistics = start(cache=["configmaps"])
    await read_all(library.face(api))
    before = reads(proxy), statistics().hits
    assert await read_all(library.face(api)) == expected
    assert (reads(proxy), statistics().hits) == (before[0], before[1] + 3)


async def test_harmless_options_are_still_hits(api, v1, proxy, namespace):
    before = reads(proxy)
    for options in (
        {"_request_timeout": 5.0},
        {"_request_timeout": (5.0, 5.0)},
        {"resource_version": "0", "limit": 1},
        {"watch": False, "timeout_seconds": 5, "_continue": "", "resource_version": ""},
    ):
        assert names(await v1.list_namespaced_config_map(namespace, **options)) == ["a", "b"]
    assert (reads(proxy), api.statistics().hits) == (before, 4)


@pytest.mark.parametrize("reason", ["version", "parameter", "header"])
async def test_what_the_cache_cannot_honour_passes_through(
    api, v1, other, proxy, namespace, reason
):
    version = (await other.list_namespaced_config_map(namespace)).metadata.resource_version
    options = {
        "version": {"resource_version": version, "resource_version_match": "Exact"},
        "parameter": {"pretty": "true"},
        "header": {},
    }[reason]
    if reason == "header":
        api.set_default_header("Impersonate-User", "admin")
        proxy.faults.respond(
            200, body={"kind": "ConfigMapList", "items": []}, where=is_list("configmaps")
        )
    before = reads(proxy)
    assert (await v1.list_namespaced_config_map(namespace, **options)).kind == "ConfigMapList"
    assert (reads(proxy), api.statistics().hits) == (before + 1, 0)
    assert reason == "header" or api.statistics().live_reads == {reason: 1}


async def test_a_header_of_one_call_sends_it_to_the_server(api, v1, namespace):
    needs(v1.list_namespaced_config_map, "_request_auth")
    await v1.list_namespaced_config_map(namespace, _headers={"X-Anything": "1"})
    assert api.statistics().live_reads == {"header": 1}


async def test_pages_are_one_snapshot(library, api, v1, other, proxy, namespace):
    before = reads(proxy)
    first = await v1.list_namespaced_config_map(namespace, limit=1)
    await other.delete_namespaced_config_map("b", namespace)
    await library.run(api.wait_caught_up)
    token = first.metadata._continue
    rest = await v1.list_namespaced_config_map(namespace, limit=9, _continue=token)
    assert (names(first), names(rest), reads(proxy)) == (["a"], ["b"], before)
    assert not rest.metadata._continue


async def test_live_covers_its_block_and_not_the_cache_started_in_it(library, connect, namespace):
    with kcache.live():
        api = connect(cache=["configmaps"])
        await library.face(api).list_namespaced_config_map(namespace)
    await library.face(api).list_namespaced_config_map(namespace)
    assert (api.statistics().hits, api.statistics().live_reads) == (1, {"bypassed": 1})


async def test_another_token_never_gets_the_caches_rights(library, api, v1, namespace):
    api.configuration.api_key = dict.fromkeys(api.configuration.api_key, "Bearer wrong")
    with pytest.raises(library.ApiException, match="401"):
        await v1.list_namespaced_config_map(namespace)


@pytest.mark.usefixtures("seeded")
async def test_a_filtered_cache_gives_no_short_answer(library, connect, namespace):
    api = connect(cache=[kcache.Cached("configmaps", label_selector="on")], trust_misses=True)
    v1 = library.face(api)
    assert names(await v1.list_namespaced_config_map(namespace, label_selector="on=1")) == ["a"]
    assert (await v1.read_namespaced_config_map("a", namespace)).kind == "ConfigMap"
    assert api.statistics().hits == 2
    assert names(await v1.list_namespaced_config_map(namespace)) == ["a", "b"]
    assert (await v1.read_namespaced_config_map("b", namespace)).metadata.name == "b"
    assert api.statistics().live_reads == {"not_cached": 2}


async def test_a_miss_is_confirmed_with_the_server(v1, proxy, other, namespace):
    proxy.faults.hold_watches()
    await other.create_namespaced_config_map(namespace, config_map("new"))
    assert (await v1.read_namespaced_config_map("new", namespace)).metadata.name == "new"


async def test_a_trusted_miss_is_the_error_that_the_stock_client_raises(
    library, connect, start, namespace
):
    async def failure(api):
        with pytest.raises(library.ApiException) as caught:
            await library.face(api).read_namespaced_config_map("missing", namespace)
        error = caught.value
        return type(error), error.status, error.reason, type(error.body), json.loads(error.body)

    expected = await failure(connect(kind=library.client.ApiClient))
    api, statistics = start(cache=["configmaps"], trust_misses=True)
    assert (await failure(api), statistics().hits) == (expected, 1)


async def test_the_dynamic_client(library, api, proxy, namespace, tmp_path):
    dynamic = await library.dynamic(api, tmp_path)
    maps = await library.run(dynamic.resources.get, api_version="v1", kind="ConfigMap")
    before = reads(proxy)
    found = await library.run(maps.get, namespace=namespace, label_selector="on")
    assert names(found.items) == ["a"]
    assert (await library.run(maps.get, name="b", namespace=namespace)).data.v == "1"
    assert reads(proxy) == before
    proxy.faults.hold_watches()
    body = {"apiVersion": "v1", "kind": "ConfigMap"} | config_map("c")
    assert (await library.run(maps.create, body, namespace=namespace)).metadata.name == "c"
    assert names((await library.run(maps.get, namespace=namespace)).items) == ["a", "b", "c"]


async def test_a_second_dynamic_client_only_checks_that_discovery_is_current(
    library, api, proxy, tmp_path_factory
):
    for _ in range(2):
        before = len(proxy.requests)
        dynamic = await library.dynamic(api, tmp_path_factory.mktemp("dynamic"))
        await library.run(dynamic.resources.get, api_version="apps/v1", kind="Deployment")
    assert [each.path for each in proxy.requests[before:] if "/api" in each.path] == ["/apis"]


@pytest.mark.usefixtures("seeded")
async def test_a_watch_resumes_from_a_cached_list(library, start, other, proxy, namespace):
    api, _ = start(cache=["configmaps"])
    method = library.face(api).list_namespaced_config_map
    version = (await method(namespace)).metadata.resource_version
    await until(lambda: proxy.watches)
    before = len(proxy.seen("watch", "configmaps"))
    await other.create_namespaced_config_map(namespace, config_map("c"))
    async with library.watch(method, namespace, resource_version=version) as next_event:
        added = await next_event()
        await other.delete_namespaced_config_map("a", namespace)
        deleted = await next_event()
    assert [added["type"], deleted["type"]] == ["ADDED", "DELETED"]
    assert names([added["object"], deleted["raw_object"]]) == ["c", "a"]
    assert isinstance(added["object"], library.client.V1ConfigMap)
    assert len(proxy.seen("watch", "configmaps")) == before


async def test_a_served_watch_ends_at_its_timeout(library, v1, proxy, namespace):
    await until(lambda: proxy.watches)
    before = len(proxy.requests)
    options = {"label_selector": "on", "timeout_seconds": 1}
    async with library.watch(v1.list_namespaced_config_map, namespace, **options) as next_event:
        assert ((await next_event())["object"].metadata.name, await next_event()) == ("a", None)
    assert not [each for each in proxy.requests[before:] if is_watch(each)]


@pytest.mark.usefixtures("seeded")
async def test_reads_before_the_first_sync_share_it(library, connect, proxy, namespace):
    proxy.faults.respond(422, body=status(422, "Invalid"), verb="watch")
    held = proxy.faults.hang(applied=True, times=1, where=is_list("configmaps"))
    read = library.face(connect(cache=["configmaps"], trust_misses=True)).read_namespaced_config_map
    # Each blocking call takes one of the loop's few threads.
    count = 50 if library.is_async else 3
    calls = [asyncio.ensure_future(read("a", namespace)) for _ in range(count)]
    await until(lambda: held.waiting)
    with pytest.raises(Exception, match="configmaps in all namespaces did not sync") as caught:
        # A pair, since `kubernetes` before 36 ignores a single number that is no integer.
        await read("a", namespace, _request_timeout=(0.005, 0.005))
    assert "Timeout" in type(caught.value).__name__
    calls.pop(0).cancel()
    held.lift()
    assert names(await asyncio.gather(*calls)) == ["a"] * (count - 1)
    assert reads(proxy) == 1


@pytest.mark.usefixtures("quick")
async def test_a_forbidden_resource_is_an_error_until_it_is_allowed(
    library, connect, proxy, namespace
):
    fault = proxy.faults.respond(403, body=status(403, "Forbidden"), times=None, verb="watch")
    v1 = library.face(connect(cache=["configmaps"]))
    for _ in range(2):
        with pytest.raises(library.ApiException, match="watch configmaps in all nam") as caught:
            await v1.list_namespaced_config_map(namespace)
        assert isinstance(caught.value, kcache.Error)
        assert (caught.value.status, json.loads(caught.value.body)["code"]) == (403, 403)
    assert (await v1.read_namespace(namespace)).metadata.name == namespace
    fault.lift()
    await until(lambda: proxy.watches)
    assert names(await v1.list_namespaced_config_map(namespace)) == []


async def test_an_unknown_entry_fails_its_own_reads_only(library, connect, namespace):
    group = new_group()
    api = connect(cache=[f"widgets.{group}", "configmaps"])
    custom = library.face(api, "CustomObjectsApi")
    with pytest.raises(kcache.UnknownResourceError, match=f"watch widgets.{group} in") as caught:
        await custom.list_cluster_custom_object(group, "v1", "widgets")
    assert caught.value.status == 404
    with pytest.raises(kcache.UnknownResourceError):
        await library.run(api.wait_synced)
    assert names(await library.face(api).list_namespaced_config_map(namespace)) == []
    assert not api.statistics().ready


async def test_a_cache_filtered_by_a_crds_own_field(library, connect, stock, namespace):
    if int((await client.VersionApi(stock).get_code()).minor) < 32:
        pytest.skip("this server has no selectable fields")
    group = new_group()
    await create_crd(stock, group, selectable=[".spec.color"])
    red = {"field_selector": "spec.color=red"}
    api = connect(cache=[kcache.Cached(f"widgets.{group}", **red)])
    custom, where = library.face(api, "CustomObjectsApi"), (group, "v1", namespace, "widgets")
    await library.run(api.wait_synced)
    for name in ("red", "blue"):
        await custom.create_namespaced_custom_object(*where, widget(group, name, color=name))
    listed = await custom.list_namespaced_custom_object(*where, **red)
    assert names(listed["items"]) == ["red"]
    await library.run(api.wait_caught_up)
    hits = api.statistics().hits
    assert names((await custom.list_namespaced_custom_object(*where, **red))["items"]) == ["red"]
    listed = await custom.list_namespaced_custom_object(*where, field_selector="spec.color=blue")
    assert (names(listed["items"]), api.statistics().hits) == (["blue"], hits + 1)


async def test_read_then_replace_loses_nothing(v1, stock, namespace):
    path = f"/api/v1/namespaces/{namespace}/configmaps/a"
    before = await send(stock, "GET", path)
    read = await v1.read_namespaced_config_map("a", namespace)
    await v1.replace_namespaced_config_map("a", namespace, read)
    assert await send(stock, "GET", path) == before


async def test_a_write_is_read_back_while_the_watch_lags(library, start, proxy, namespace):
    v1 = library.face(start(cache=["configmaps"], trust_misses=True)[0])
    await v1.list_namespaced_config_map(namespace)
    proxy.faults.hold_watches()
    await v1.create_namespaced_config_map(namespace, config_map("a", v="1"))
    await library.raw(v1.patch_namespaced_config_map, "a", namespace, {"data": {"v": "2"}})
    assert (await v1.read_namespaced_config_map("a", namespace)).data == {"v": "2"}


async def test_a_refusal_for_overload_is_retried(library, start, proxy, namespace):
    v1 = library.face(start(cache=None)[0])
    proxy.faults.respond(
        429, body=b"Too many requests", headers={"Retry-After": "0"}, where=is_list("configmaps")
    )
    assert names(await v1.list_namespaced_config_map(namespace)) == []
    assert reads(proxy) == 2


async def test_secrets_and_tokens_stay_out_of_logs(library, connect, namespace, caplog):
    # Before 37, the official client itself logs the body of each live reply.
    caplog.set_level(logging.INFO, "kubernetes.client.rest")
    caplog.set_level(logging.DEBUG)
    api = connect(cache=[kcache.Cached("secrets", namespace=namespace)])
    v1 = library.face(api)
    api.informer("secrets", namespace=namespace).add_handler(on_add=lambda each: 1 / 0)
    secret = {"metadata": {"name": "s"}, "data": {"k": "aHVzaGh1c2g="}}
    await v1.create_namespaced_secret(namespace, secret)
    await library.run(api.wait_caught_up)
    with kcache.live():
        await v1.read_namespaced_secret("s", namespace)
    said = caplog.text + repr(api.statistics())
    assert "ZeroDivisionError" in said
    assert "aHVzaGh1c2g" not in said
    assert "Bearer" not in said


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache": True}, 'cache must be "auto"'),
        ({"cache": [client.V1Pod()]}, "model class"),
        ({"max_staleness": 0}, "max_staleness must be"),
        ({"retries": -1}, "retries must be"),
        ({"throttle": 5}, "throttle must be"),
        ({"write_budgets": [5]}, "write_budgets must be"),
        ({"write_budgets": kcache.WriteBudget(writes_per_second=1)}, "write_budgets must be"),
        ({"discovery_cache": False}, "discovery_cache must be"),
        ({"cahce": None}, "cahce"),
    ],
)
async def test_bad_options(library, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        library.caching_class(library.client.Configuration("http://127.0.0.1:1"), **options)

"""What the cache answers, what passes through, and the ways that programs use the stock client."""

import asyncio
import contextlib
import json
import logging

import pytest
from kubernetes_asyncio import client, dynamic, watch
from kubernetes_asyncio.client import ApiException, V1ConfigMap

import kcache
from tests.benchmarks.population import send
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
async def api(connect, other, namespace):
    for name, labels in (("a", {"on": "1"}), ("b", {})):
        await other.create_namespaced_config_map(namespace, config_map(name, labels, v="1"))
    api = connect(cache=[kcache.Cached(V1ConfigMap, namespace=namespace)])
    await api.wait_synced()
    return api


@pytest.fixture
def v1(api):
    return client.CoreV1Api(api)


def reads(proxy):
    return len(proxy.seen("get", "configmaps"))


async def test_harmless_options_are_still_hits(api, v1, proxy, namespace):
    before = reads(proxy)
    for options in (
        {"_request_timeout": 5},
        {"resource_version": "0", "limit": 1},
        {"watch": False, "timeout_seconds": 5, "_continue": "", "resource_version": ""},
    ):
        assert names(await v1.list_namespaced_config_map(namespace, **options)) == ["a", "b"]
    later = v1.list_namespaced_config_map(namespace, async_req=True)
    assert names(await (await asyncio.to_thread(later.get))) == ["a", "b"]
    assert names(json.loads(api.last_response.data)["items"]) == ["a", "b"]
    assert (reads(proxy), api.statistics().hits) == (before, 4)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"limit": 1}, "paging"),
        ({"resource_version": "1"}, "version"),
        ({"pretty": "true"}, "parameter"),
        ({"_headers": {"X-Anything": "1"}}, "header"),
    ],
)
async def test_what_the_cache_cannot_honour_passes_through(
    api, v1, proxy, namespace, options, reason
):
    before = reads(proxy)
    assert (await v1.list_namespaced_config_map(namespace, **options)).kind == "ConfigMapList"
    assert (reads(proxy), api.statistics().live_reads) == (before + 1, {reason: 1})


async def test_paging_to_the_end(v1, namespace):
    first = await v1.list_namespaced_config_map(namespace, limit=1)
    rest = await v1.list_namespaced_config_map(
        namespace, limit=9, _continue=first.metadata._continue
    )
    assert (names(first), names(rest)) == (["a"], ["b"])


async def test_live_covers_its_block_and_not_the_cache_started_in_it(connect, namespace):
    with kcache.live():
        api = connect(cache=[V1ConfigMap])
        await client.CoreV1Api(api).list_namespaced_config_map(namespace)
    await client.CoreV1Api(api).list_namespaced_config_map(namespace)
    assert (api.statistics().hits, api.statistics().live_reads) == (1, {"bypassed": 1})


async def test_other_credentials_never_get_the_caches_rights(api, v1, proxy, namespace):
    wrong = {"in": "header", "key": "authorization", "value": "Bearer wrong", "type": "api_key"}
    with pytest.raises(ApiException, match="401"):
        await v1.list_namespaced_config_map(namespace, _request_auth=wrong)
    path = f"/api/v1/namespaces/{namespace}/configmaps"
    before = reads(proxy)
    proxy.answer(is_list("configmaps"), 403, status(403, "Forbidden"), times=5)
    own = {"auth_settings": ["BearerToken"]}
    for options in (
        {},
        own | {"header_params": {"Impersonate-User": "bob"}},
        own | {"header_params": {"Accept": "application/json;as=Table;g=meta.k8s.io;v=v1"}},
        own | {"_host": proxy.url.replace("127.0.0.1", "localhost")},
    ):
        with pytest.raises(ApiException, match="403"):
            await api.call_api(path, "GET", **options)
    api.set_default_header("Impersonate-User", "bob")
    with pytest.raises(ApiException, match="403"):
        await v1.list_namespaced_config_map(namespace)
    assert (reads(proxy), api.statistics().hits) == (before + 5, 0)
    assert not any("kcache" in name.lower() for each in proxy.requests for name in each.headers)


async def test_subclasses(connect, proxy, other, namespace):
    await other.create_namespaced_config_map(namespace, config_map("a"))
    sizes = []

    class WithTimeouts(kcache.ApiClient):
        async def call_api(self, *arguments, **options):
            return await super().call_api(*arguments, **options | {"_request_timeout": 30})

    class Wrapping(kcache.ApiClient):
        token = None

        async def request(self, method, url, *, headers, **options):
            headers = headers | ({"authorization": self.token} if self.token else {})
            response = await super().request(method, url, headers=headers, **options)
            sizes.append(len(response.data))
            return response

    for kind in (WithTimeouts, Wrapping):
        api = connect(kind=kind, cache=[V1ConfigMap])
        assert names(await client.CoreV1Api(api).list_namespaced_config_map(namespace)) == ["a"]
        assert api.statistics().hits == 1
    assert sizes[0] > 100
    api.token = "Bearer wrong"
    with pytest.raises(ApiException, match="401"):
        await client.CoreV1Api(api).list_namespaced_config_map(namespace)


async def test_a_filtered_cache_gives_no_short_answer(connect, other, namespace):
    for name, labels in (("a", {"on": "1"}), ("b", {})):
        await other.create_namespaced_config_map(namespace, config_map(name, labels))
    api = connect(cache=[kcache.Cached(V1ConfigMap, label_selector="on")], trust_misses=True)
    v1 = client.CoreV1Api(api)
    assert names(await v1.list_namespaced_config_map(namespace, label_selector="on=1")) == ["a"]
    assert (await v1.read_namespaced_config_map("a", namespace)).kind == "ConfigMap"
    assert api.statistics().hits == 2
    assert names(await v1.list_namespaced_config_map(namespace)) == ["a", "b"]
    assert (await v1.read_namespaced_config_map("b", namespace)).metadata.name == "b"
    assert api.statistics().live_reads == {"not_cached": 2}


async def test_a_miss_is_confirmed_with_the_server(v1, proxy, other, namespace):
    proxy.hold_watches()
    await other.create_namespaced_config_map(namespace, config_map("new"))
    assert (await v1.read_namespaced_config_map("new", namespace)).metadata.name == "new"


async def test_the_dynamic_client(api, proxy, namespace, tmp_path):
    dynamic_client = await dynamic.DynamicClient(api, cache_file=str(tmp_path / "discovery"))
    maps = await dynamic_client.resources.get(api_version="v1", kind="ConfigMap")
    before = reads(proxy)
    assert names((await maps.get(namespace=namespace, label_selector="on")).items) == ["a"]
    assert (await maps.get(name="b", namespace=namespace)).data.v == "1"
    assert reads(proxy) == before
    proxy.hold_watches()
    body = {"apiVersion": "v1", "kind": "ConfigMap"} | config_map("c")
    assert (await maps.create(body, namespace=namespace)).metadata.name == "c"
    assert names((await maps.get(namespace=namespace)).items) == ["a", "b", "c"]


async def test_an_unread_response_can_be_read_in_any_way(v1, namespace):
    for bypass in (False, True):
        with kcache.live() if bypass else contextlib.nullcontext():
            call = lambda: v1.read_namespaced_config_map("a", namespace, _preload_content=False)  # noqa: E731
            async with await call() as response:
                response.raise_for_status()
                assert json.loads(await response.content.readline())["data"] == {"v": "1"}
            assert json.loads(await (await call()).text())["kind"] == "ConfigMap"
            assert (await call()).headers["content-type"] == "application/json"
    missing = await v1.read_namespaced_config_map("missing", namespace, _preload_content=False)
    assert (missing.status, (await missing.json())["reason"]) == (404, "NotFound")


async def test_a_watch_resumes_from_a_cached_list(v1, other, namespace):
    version = (await v1.list_namespaced_config_map(namespace)).metadata.resource_version
    await other.create_namespaced_config_map(namespace, config_map("c"))
    async with watch.Watch() as watcher:
        stream = watcher.stream(v1.list_namespaced_config_map, namespace, resource_version=version)
        event = await anext(stream)
    assert (event["type"], event["object"].metadata.name) == ("ADDED", "c")


async def test_users_watches_starve_no_request(connect, cluster, namespace):
    configuration = cluster.configuration_for("admin")
    configuration.connection_pool_maxsize = 2
    v1 = client.CoreV1Api(connect(configuration, cache=None))
    version = (await v1.list_namespaced_config_map(namespace)).metadata.resource_version
    options = {"watch": True, "resource_version": version, "_preload_content": False}
    watches = [await v1.list_namespaced_config_map(namespace, **options) for _ in range(5)]
    await v1.create_namespaced_config_map(namespace, config_map("a"))
    for each in watches:
        async with each:
            assert b"ADDED" in await each.content.readline()


async def test_reads_before_the_first_sync_share_it(connect, proxy, other, namespace):
    await other.create_namespaced_config_map(namespace, config_map("a"))
    proxy.answer(is_watch, 422, status(422, "Invalid"))
    held = proxy.hold_reply(is_list("configmaps"), release := asyncio.Event())
    v1 = client.CoreV1Api(connect(cache=[V1ConfigMap], trust_misses=True))
    calls = [
        asyncio.ensure_future(v1.read_namespaced_config_map("a", namespace)) for _ in range(50)
    ]
    await until(lambda: held)
    with pytest.raises(TimeoutError, match="configmaps in all namespaces did not sync"):
        await v1.read_namespaced_config_map("a", namespace, _request_timeout=0.01)
    calls.pop(0).cancel()
    release.set()
    assert names(await asyncio.gather(*calls)) == ["a"] * 49
    assert reads(proxy) == 1


@pytest.mark.usefixtures("quick")
async def test_a_forbidden_resource_is_an_error_until_it_is_allowed(connect, proxy, namespace):
    rule = proxy.answer(is_watch, 403, status(403, "Forbidden"), times=9999)
    v1 = client.CoreV1Api(connect(cache=[V1ConfigMap]))
    for _ in range(2):
        with pytest.raises(ApiException, match="watch configmaps in all namespaces") as caught:
            await v1.list_namespaced_config_map(namespace)
        assert isinstance(caught.value, kcache.Error)
        assert (caught.value.status, json.loads(caught.value.body)["code"]) == (403, 403)
    assert (await v1.read_namespace(namespace)).metadata.name == namespace
    rule.times = 0
    await until(lambda: proxy.open_watches)
    assert names(await v1.list_namespaced_config_map(namespace)) == []


async def test_an_unknown_entry_fails_its_own_reads_only(connect, stock, namespace):
    group = new_group()
    api = connect(cache=[f"widgets.{group}", V1ConfigMap])
    custom = client.CustomObjectsApi(api)
    with pytest.raises(
        kcache.UnknownResourceError, match=f"watch widgets.{group} in all"
    ) as caught:
        await custom.list_cluster_custom_object(group, "v1", "widgets")
    assert caught.value.status == 404
    with pytest.raises(kcache.UnknownResourceError):
        await api.wait_synced()
    assert names(await client.CoreV1Api(api).list_namespaced_config_map(namespace)) == []
    assert not api.statistics().ready


async def test_a_crds_own_selectable_fields_are_left_to_the_server(connect, stock, namespace):
    if int((await client.VersionApi(stock).get_code()).minor) < 32:
        pytest.skip("this server has no selectable fields")
    group = new_group()
    await create_crd(stock, group, selectable=[".spec.color"])
    red = {"field_selector": "spec.color=red"}
    api = connect(cache=[kcache.Cached(f"widgets.{group}", **red)])
    custom, where = client.CustomObjectsApi(api), (group, "v1", namespace, "widgets")
    await api.wait_synced()
    for name in ("red", "blue"):
        await custom.create_namespaced_custom_object(*where, widget(group, name, color=name))
    listed = await custom.list_namespaced_custom_object(*where, **red)
    assert names(listed["items"]) == ["red"]
    await api.wait_caught_up()
    hits = api.statistics().hits
    assert names((await custom.list_namespaced_custom_object(*where, **red))["items"]) == ["red"]
    listed = await custom.list_namespaced_custom_object(*where, field_selector="spec.color=blue")
    assert (names(listed["items"]), api.statistics().hits) == (["blue"], hits + 1)


async def test_read_then_replace_loses_nothing(v1, stock, namespace):
    path = f"/api/v1/namespaces/{namespace}/configmaps/a"
    before = await send(stock, "GET", path)
    await v1.replace_namespaced_config_map(
        "a", namespace, await v1.read_namespaced_config_map("a", namespace)
    )
    assert await send(stock, "GET", path) == before


async def test_secrets_and_tokens_stay_out_of_logs(connect, cluster, namespace, caplog):
    caplog.set_level(logging.DEBUG)
    api = connect(cache=[kcache.Cached("secrets", namespace=namespace)])
    v1 = client.CoreV1Api(api)
    api.informer("secrets", namespace=namespace).add_handler(on_add=lambda each: 1 / 0)
    secret = {"metadata": {"name": "s"}, "data": {"k": "aHVzaGh1c2g="}}
    await v1.create_namespaced_secret(namespace, secret)
    await api.wait_caught_up()
    with kcache.live():
        await v1.read_namespaced_secret("s", namespace)
    said = caplog.text + repr(api.statistics())
    assert "ZeroDivisionError" in said
    assert "aHVzaGh1c2g" not in said
    assert "Bearer" not in said


async def test_closing(connect, proxy, namespace):
    proxy.hang(lambda each: "secrets" in each.path, times=9)
    api = connect(cache=[V1ConfigMap, "secrets"])
    v1 = client.CoreV1Api(api)
    waiting = asyncio.ensure_future(v1.list_namespaced_secret(namespace))
    await v1.list_namespaced_config_map(namespace)
    await until(lambda: proxy.seen("watch", "secrets"))
    await asyncio.gather(api.close(), api.close())
    for call in (waiting, v1.list_node()):
        with pytest.raises(kcache.UsageError, match="closed"):
            await call
    assert not [task for task in asyncio.all_tasks() if task.get_name().startswith("kcache")]
    await until(lambda: not proxy.open_watches)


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
    ],
)
async def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kcache.ApiClient(client.Configuration(), **options)


@pytest.mark.usefixtures("quick")
async def test_real_rights(control_plane):
    """Explicit caching names what is missing, automatic caching stays live, and both heal."""
    options = {"discovery_cache": None, "max_staleness": 2}
    alice = control_plane.configuration_for("alice")
    async with client.ApiClient(control_plane.configuration) as admin:
        made = await client.CoreV1Api(admin).create_namespace({"metadata": {"generateName": "r-"}})
        space = made.metadata.name
        base = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{space}"
        binding = {"subjects": [{"kind": "User", "name": "alice"}], "metadata": {"name": "r"}}
        binding["roleRef"] = {"kind": "Role", "name": "r"}
        await send(admin, "POST", f"{base}/rolebindings", binding)

        async def allow(*verbs):
            rule = {"apiGroups": [""], "resources": ["configmaps"], "verbs": verbs}
            await send(
                admin, "PUT", f"{base}/roles/r", {"metadata": {"name": "r"}, "rules": [rule]}
            )

        async def code(api):
            try:
                return await client.CoreV1Api(api).list_namespaced_config_map(space) and 200
            except ApiException as error:
                return error.status

        async def gives(api, expected):
            return await code(api) == expected

        await allow("get", "list")
        async with kcache.ApiClient(alice, **options) as auto:
            await until(lambda: gives(auto, 200))
            while "refused" not in auto.statistics().live_reads:
                assert await code(auto) == 200
        scoped = kcache.Cached(V1ConfigMap, namespace=space)
        async with kcache.ApiClient(alice, cache=[scoped], **options) as api:
            with pytest.raises(kcache.ApiError, match=f"namespace {space}.*cannot watch resource"):
                await client.CoreV1Api(api).list_namespaced_config_map(space)
            await allow("list", "watch")
            await until(lambda: gives(api, 200))
            await allow("get")
            await until(lambda: gives(api, 403))
            await allow("list", "watch")
            await until(lambda: api.statistics().ready)
            with pytest.raises(kcache.ApiError, match="configmaps in all namespaces"):
                await api.lister(V1ConfigMap)

"""The ways to use a client that are particular to kubernetes-asyncio."""

import asyncio
import contextlib
import json

import pytest
from kubernetes_asyncio import client
from kubernetes_asyncio.client import ApiException, V1ConfigMap

import kcache
from tests.population import send
from tests.support import (
    config_map,
    is_list,
    names,
    status,
    until,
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


async def test_async_req_and_the_last_response(api, v1, proxy, namespace):
    before = reads(proxy)
    later = v1.list_namespaced_config_map(namespace, async_req=True)
    assert names(await (await asyncio.to_thread(later.get))) == ["a", "b"]
    assert names(json.loads(api.last_response.data)["items"]) == ["a", "b"]
    assert (reads(proxy), api.statistics().hits) == (before, 1)


async def test_other_credentials_never_get_the_caches_rights(api, v1, proxy, namespace):
    wrong = {"in": "header", "key": "authorization", "value": "Bearer wrong", "type": "api_key"}
    with pytest.raises(ApiException, match="401"):
        await v1.list_namespaced_config_map(namespace, _request_auth=wrong)
    path = f"/api/v1/namespaces/{namespace}/configmaps"
    before = reads(proxy)
    proxy.faults.respond(403, body=status(403, "Forbidden"), times=5, where=is_list("configmaps"))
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


async def test_closing(connect, proxy, namespace):
    proxy.faults.hang(times=9, where=lambda each: "secrets" in each.path)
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
    await until(lambda: not proxy.watches)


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

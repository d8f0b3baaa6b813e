"""Discovery through kcache.ApiClient, compared with what a server says to the stock client."""

import asyncio
import json
import uuid

import pytest
from kubernetes_asyncio import client
from kubernetes_asyncio.dynamic import DynamicClient
from kubernetes_asyncio.dynamic.exceptions import ResourceNotFoundError

import kcache
from kcache.clients.models import codec_for
from tests.discovery.crds import definition


@pytest.fixture
async def stock(cluster):
    async with client.ApiClient(cluster.configuration_for("admin")) as api:
        yield api


@pytest.fixture
async def api(cluster):
    async with kcache.ApiClient(cluster.configuration) as api:
        yield api


@pytest.fixture
def group():
    return f"g{uuid.uuid4().hex[:8]}.example.com"


async def get(api, path):
    options = {"auth_settings": ["BearerToken"], "_preload_content": False}
    response = await api.call_api(path, "GET", **options)
    body = await response.read()
    return json.loads(body) if response.status == 200 else None


async def until(condition):
    async with asyncio.timeout(60):
        while not await condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def until_served(stock, group, count):
    """Wait until the stock DynamicClient would see this many resources in the group."""

    async def is_so():
        listed = any(each["name"] == group for each in (await get(stock, "/apis"))["groups"])
        served = (await get(stock, f"/apis/{group}/v1") or {}).get("resources") or []
        return sum("/" not in each["name"] for each in served) == count and listed == bool(count)

    await until(is_so)


async def install(api, group, kind):
    await client.ApiextensionsV1Api(api).create_custom_resource_definition(definition(group, kind))


@pytest.mark.since(27, "aggregated discovery")
async def test_documents_equal_the_servers(api, stock, group):
    def comparable(document):
        for each in document["resources"]:
            each.pop("storageVersionHash", None)
        return document | {"resources": sorted(document["resources"], key=lambda r: r["name"])}

    def by_name(document):
        # The CRDs of other tests may still be coming or going.
        return {
            each["name"]: each
            for each in document["groups"]
            if each["name"] == group or "." not in each["name"] or "k8s.io" in each["name"]
        }

    await install(stock, group, "Widget")
    await until_served(stock, group, 1)
    groups = by_name(await get(stock, "/apis"))
    assert by_name(await get(api, "/apis")) == groups
    assert await get(api, "/version") == await get(stock, "/version")
    paths = [f"/apis/{v['groupVersion']}" for each in groups.values() for v in each["versions"]]
    ours = {path: comparable(await get(api, path)) for path in ["/api/v1", *paths]}
    assert api.statistics().requests.total < len(paths) / 2
    assert ours == {path: comparable(await get(stock, path)) for path in ours}


@pytest.mark.since(27, "aggregated discovery")
async def test_every_model_resolves_to_its_resource(api):
    resources = await api.discovery.resources()
    model_for = codec_for(client).model_for
    models = {model_for(r.group, r.version, r.kind): r for r in resources}
    models.pop(None, None)
    assert {client.V1Pod, client.CoreV1Event, client.V1CustomResourceDefinition} <= set(models)
    for model, resource in models.items():
        assert await api.discovery.resolve(model) == resource
    assert api.statistics().requests.by_method == {"GET": {200: 2}}


@pytest.mark.since(27, "aggregated discovery")
async def test_a_second_client_starts_from_the_disk(api, cluster):
    expected = await api.discovery.resolve("deploy")
    async with kcache.ApiClient(cluster.configuration) as second:
        assert await second.discovery.resolve("deploy") == expected
        assert second.statistics().requests.total == 0
        await second.discovery.refresh()
        assert second.statistics().requests.by_method["GET"][304] >= 1


@pytest.mark.since(27, "aggregated discovery")
async def test_a_dynamic_client_follows_the_crds_of_others(api, stock, group, tmp_path):
    dynamic = await DynamicClient(api, cache_file=str(tmp_path / "dynamic.json"))
    assert (await dynamic.resources.get(api_version="v1", kind="Pod")).namespaced
    assert api.statistics().requests.total <= 5
    for count, kind in enumerate(["Widget", "Gadget", "Gizmo"], 1):
        with pytest.raises(ResourceNotFoundError):
            await dynamic.resources.get(api_version=f"{group}/v1", kind=kind)
        await install(stock, group, kind)
        await until_served(stock, group, count)
        found = await dynamic.resources.get(api_version=f"{group}/v1", kind=kind)
        assert set(found.subresources) == {"status", "scale"}
    await client.ApiextensionsV1Api(stock).delete_custom_resource_definition(f"gizmos.{group}")
    await until_served(stock, group, 2)
    await dynamic.resources.invalidate_cache()
    with pytest.raises(ResourceNotFoundError):
        await dynamic.resources.get(api_version=f"{group}/v1", kind="Gizmo")


async def test_its_own_crds_come_and_go(api, stock, group):
    async def is_gone():
        try:
            return not await api.discovery.resolve(f"widgets.{group}")
        except kcache.UnknownResourceError:
            return True

    assert all([await is_gone() for _ in range(10)])
    await install(api, group, "Widget")
    await until_served(stock, group, 1)
    assert not await is_gone()
    await client.ApiextensionsV1Api(api).delete_custom_resource_definition(f"widgets.{group}")
    await until(is_gone)


async def test_an_api_service_that_is_down(control_plane, group):
    spec = {"group": group, "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1}
    spec |= {"service": {"namespace": "default", "name": "absent"}, "insecureSkipTLSVerify": True}
    async with kcache.ApiClient(control_plane.configuration) as api:

        async def is_reported():
            return f"{group}/v1" in await api.discovery.unavailable()

        services = client.ApiregistrationV1Api(api)
        await services.create_api_service({"metadata": {"name": f"v1.{group}"}, "spec": spec})
        try:
            await until(is_reported)
            with pytest.raises(kcache.UnavailableResourceError, match="503"):
                await api.discovery.resolve(f"widgets.{group}")
            assert (await api.discovery.resolve("deploy")).kind == "Deployment"
        finally:
            await services.delete_api_service(f"v1.{group}")

"""Replies that show the server's state only in passing: a lagging cache must not undo them."""

import pytest
from kubernetes_asyncio import client
from kubernetes_asyncio.client import ApiException

import kcache
from tests.support import config_map, names, pod, until

pytestmark = pytest.mark.usefixtures("quick")
BINDING = {"metadata": {"name": "a"}, "target": {"kind": "Node", "name": "new"}}


@pytest.fixture
def lagging(connect, proxy, namespace):
    """Gives a client whose cache of a resource has synced, and the hold on its watch."""

    async def start(resource):
        api = connect(cache=[kcache.Cached(resource, namespace=namespace)])
        await api.wait_synced()
        await until(lambda: proxy.watches)
        return client.CoreV1Api(api), proxy.faults.hold_watches()

    return start


@pytest.mark.parametrize(
    "parameters",
    [[("limit", 1)], [("pretty", "true")], [("unheardOf", "1")]],
    ids=["between two pages", "pretty", "unknown parameter"],
)
async def test_an_object_that_a_live_list_lacked(lagging, other, namespace, parameters):
    async def page(token):
        path = f"/api/v1/namespaces/{namespace}/configmaps"
        query = [*parameters, ("continue", token)]
        options = {"auth_settings": ["BearerToken"], "_preload_content": False}
        with kcache.live():
            response = await v1.api_client.call_api(path, "GET", query_params=query, **options)
        return await response.json()

    for name in "abc":
        await other.create_namespaced_config_map(namespace, config_map(name))
    v1, _ = await lagging("configmaps")
    await other.delete_namespaced_config_map("b", namespace)
    pages = [await page("")]
    while token := pages[-1]["metadata"].get("continue"):
        pages.append(await page(token))
    assert [name for each in pages for name in names(each["items"])] == ["a", "c"]
    assert names(await v1.list_namespaced_config_map(namespace)) == ["a", "c"]


@pytest.mark.parametrize("write", ["dry run", "dry run in conflict", "JSON patch that fails"])
async def test_a_write_that_changed_nothing(lagging, other, namespace, write):
    old = await other.create_namespaced_config_map(namespace, config_map("a", v="1"))
    v1, _ = await lagging("configmaps")
    await other.replace_namespaced_config_map("a", namespace, config_map("a", v="2"))
    if write == "dry run":
        tried = await v1.patch_namespaced_config_map("a", namespace, {"data": {}}, dry_run="All")
        assert tried.data == {"v": "2"}
    elif write == "dry run in conflict":
        with pytest.raises(ApiException, match="409"):
            await v1.replace_namespaced_config_map("a", namespace, old, dry_run="All")
    else:
        test = {"op": "test", "path": "/data/v", "value": "1"}
        with pytest.raises(ApiException, match="422"):
            await v1.patch_namespaced_config_map("a", namespace, [test])
    assert (await v1.read_namespaced_config_map("a", namespace)).data == {"v": "2"}


async def test_an_earlier_pods_deletion_is_no_binding(lagging, other, namespace):
    await other.create_namespaced_pod(namespace, pod("a"))
    v1, hold = await lagging("pods")
    await other.delete_namespaced_pod("a", namespace)
    await other.create_namespaced_pod(namespace, pod("a"))
    await v1.create_namespaced_pod_binding("a", namespace, BINDING, _preload_content=False)
    hold.release(2)  # The first pod is marked, and then removed.
    await until(lambda: v1.api_client.statistics().informers[0].events == 2)
    [found] = (await v1.list_namespaced_pod(namespace)).items
    assert found.spec.node_name == "new"


@pytest.mark.parametrize("cluster", [pytest.param("real", marks=pytest.mark.real)], indirect=True)
async def test_an_event_that_was_read_in_the_other_group(lagging, other, namespace):
    event = {"metadata": {"name": "a"}, "involvedObject": {"namespace": namespace}, "message": "1"}
    await other.create_namespaced_event(namespace, event)
    v1, _ = await lagging("events")
    await other.patch_namespaced_event("a", namespace, {"message": "2"})
    read = client.EventsV1Api(v1.api_client).read_namespaced_event
    assert (await (await read("a", namespace, _preload_content=False)).json())["note"] == "2"
    assert (await v1.read_namespaced_event("a", namespace)).message == "2"

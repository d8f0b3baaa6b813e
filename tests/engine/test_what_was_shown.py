"""Replies that show the server's state only in passing: a lagging cache must not undo them."""

import pytest
from kubernetes_asyncio import client
from kubernetes_asyncio.client import ApiException

import kcache
from tests.support import config_map, names, pod, until

pytestmark = pytest.mark.usefixtures("quick")
BINDING = {"metadata": {"name": "a"}, "target": {"kind": "Node", "name": "new"}}
ON = {"on": "1"}


@pytest.fixture
def lagging(connect, proxy, namespace):
    """Gives a client whose cache of a resource has synced, and the hold on its watch."""

    async def start(resource, **selectors):
        api = connect(cache=[kcache.Cached(resource, namespace=namespace, **selectors)])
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


@pytest.mark.parametrize(
    "scope",
    [
        {},
        {"label_selector": "on=1"},
        {"field_selector": "status.phase=Pending"},
        {"field_selector": "spec.nodeName!=old"},
    ],
    ids=str,
)
async def test_an_earlier_pods_deletion_is_no_binding(lagging, other, namespace, scope):
    await other.create_namespaced_pod(namespace, pod("a", ON))
    v1, hold = await lagging("pods", **scope)
    await other.delete_namespaced_pod("a", namespace)
    await other.create_namespaced_pod(namespace, pod("a", ON))
    await v1.create_namespaced_pod_binding("a", namespace, BINDING, _preload_content=False)
    hold.release(2)  # The first pod is marked, and then removed.
    await until(lambda: v1.api_client.statistics().informers[0].events == 2)
    [found] = (await v1.list_namespaced_pod(namespace, **scope)).items
    assert found.spec.node_name == "new"


@pytest.mark.parametrize("names_uid", [False, True])
@pytest.mark.parametrize("action", ["binding", "eviction"])
async def test_a_pod_that_left_a_selector_may_have_returned(
    lagging, other, namespace, action, names_uid
):
    spec = {"nodeName": "new"} if action == "eviction" else {}
    created = await other.create_namespaced_pod(namespace, pod("a", ON, **spec))
    await other.patch_namespaced_pod_status("a", namespace, {"status": {"phase": "Running"}})
    v1, hold = await lagging("pods", label_selector="on=1")
    for value in "01":
        await other.patch_namespaced_pod("a", namespace, {"metadata": {"labels": {"on": value}}})
    uid = {"uid": created.metadata.uid} if names_uid else {}
    if action == "binding":
        body = BINDING | {"metadata": {"name": "a"} | uid}
    else:
        body = {"metadata": {"name": "a"}, "deleteOptions": {"preconditions": uid}}
    send = getattr(v1, f"create_namespaced_pod_{action}")
    await send("a", namespace, body, _preload_content=False)
    hold.release(1)
    await until(lambda: v1.api_client.statistics().informers[0].events == 1)
    [found] = (await v1.list_namespaced_pod(namespace, label_selector="on=1")).items
    assert found.spec.node_name == "new"
    assert (found.metadata.deletion_timestamp is not None) == (action == "eviction")


async def test_an_object_that_outlives_a_deletecollection_may_have_left_and_returned(
    lagging, other, namespace
):
    body = config_map("a", ON, finalizers=["example.com/keep"])
    created = await other.create_namespaced_config_map(namespace, body)
    v1, hold = await lagging("configmaps", label_selector="on=1")
    for value in "01":
        patch = {"metadata": {"labels": {"on": value}}}
        await other.patch_namespaced_config_map("a", namespace, patch)
    # The server lists and then deletes. An exact version puts those changes between the two.
    await v1.delete_collection_namespaced_config_map(
        namespace,
        resource_version=created.metadata.resource_version,
        resource_version_match="Exact",
        body={"propagationPolicy": "Background"},  # Or the version would be a precondition too.
    )
    hold.release(1)
    await until(lambda: v1.api_client.statistics().informers[0].events == 1)
    [found] = (await v1.list_namespaced_config_map(namespace, label_selector="on=1")).items
    assert found.metadata.deletion_timestamp is not None


@pytest.mark.parametrize(
    ("scope", "most_live"), [({}, 0), ({"label_selector": "on=1"}, 1)], ids=str
)
async def test_a_deletecollection_is_soon_read_from_the_cache(
    lagging, other, namespace, scope, most_live
):
    for name in "abc":
        await other.create_namespaced_config_map(namespace, config_map(name, ON))
    v1, hold = await lagging("configmaps", **scope)
    await v1.delete_collection_namespaced_config_map(namespace)
    hold.release(3)
    await until(lambda: v1.api_client.statistics().informers[0].events == 3)
    for _ in range(5):
        assert (await v1.list_namespaced_config_map(namespace, **scope)).items == []
    assert sum(v1.api_client.statistics().live_reads.values()) <= most_live


@pytest.mark.parametrize("labels", ["", "on=1"])
async def test_a_bound_pod_leaves_a_schedulers_cache_at_no_cost(lagging, other, namespace, labels):
    unbound = {"field_selector": "spec.nodeName=", "label_selector": labels}
    await other.create_namespaced_pod(namespace, pod("a", ON))
    v1, hold = await lagging("pods", **unbound)
    await v1.create_namespaced_pod_binding("a", namespace, BINDING, _preload_content=False)
    hold.release(1)
    await until(lambda: v1.api_client.statistics().informers[0].events == 1)
    assert (await v1.list_namespaced_pod(namespace, **unbound)).items == []
    assert not v1.api_client.statistics().live_reads


@pytest.mark.parametrize("cluster", [pytest.param("real", marks=pytest.mark.real)], indirect=True)
async def test_an_event_that_was_read_in_the_other_group(lagging, other, namespace):
    event = {"metadata": {"name": "a"}, "involvedObject": {"namespace": namespace}, "message": "1"}
    await other.create_namespaced_event(namespace, event)
    v1, _ = await lagging("events")
    await other.patch_namespaced_event("a", namespace, {"message": "2"})
    read = client.EventsV1Api(v1.api_client).read_namespaced_event
    assert (await (await read("a", namespace, _preload_content=False)).json())["note"] == "2"
    assert (await v1.read_namespaced_event("a", namespace)).message == "2"

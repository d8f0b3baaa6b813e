"""An object that leaves one filtered list is not missing from the cached list that it enters."""

import pytest
from kubernetes_asyncio import client

import kcache
from tests.support import config_map, names, until

pytestmark = pytest.mark.usefixtures("quick")
RED, BLUE = "color=red", "color=blue"


@pytest.fixture
def start(connect, proxy, other, namespace):
    """Gives a client with these caches, on a server with one red object."""

    async def start(*selectors):
        await other.create_namespaced_config_map(namespace, config_map("a", {"color": "red"}))
        scopes = [{"namespace": namespace, "label_selector": each} for each in selectors]
        api = connect(cache=[kcache.Cached("configmaps", **scope) for scope in scopes])
        await api.wait_synced()
        await until(lambda: len(proxy.watches) == len(selectors))
        return client.CoreV1Api(api)

    return start


@pytest.fixture
def listed(namespace):
    async def listed(v1, selector):
        return names(await v1.list_namespaced_config_map(namespace, label_selector=selector))

    return listed


@pytest.fixture
def turn_blue(other, namespace):
    body = {"metadata": {"labels": {"color": "blue"}}}
    return lambda: other.patch_namespaced_config_map("a", namespace, body)


@pytest.mark.parametrize("seen_in", ["list", "get", "write", "another cache"])
async def test_one_that_left_a_live_list(start, listed, turn_blue, proxy, namespace, seen_in):
    v1 = await start(BLUE, *[RED] * (seen_in == "another cache"))
    if seen_in == "get":
        await v1.read_namespaced_config_map("a", namespace)
    elif seen_in == "write":
        await v1.patch_namespaced_config_map("a", namespace, {"data": {"v": "1"}})
    else:
        assert await listed(v1, RED) == ["a"]
    proxy.faults.hold_watches()
    await turn_blue()
    assert await listed(v1, "color,color!=blue") == []
    assert await listed(v1, BLUE) == ["a"]


async def test_one_that_left_a_cache_across_a_relist(start, listed, turn_blue, proxy):
    v1 = await start(RED, BLUE)
    proxy.faults.silence_watches()
    await turn_blue()
    red_watch = {"verb": "watch", "where": lambda each: each.query.get("labelSelector") == RED}
    proxy.faults.respond(410, **red_watch)
    proxy.faults.cut_watches(**red_watch)
    await until(lambda: sum(each.lists for each in v1.api_client.statistics().informers) == 3)
    assert await listed(v1, RED) == []
    assert await listed(v1, BLUE) == ["a"]


async def test_a_live_list_that_has_lost_nothing_costs_the_cache_nothing(start, listed, proxy):
    v1 = await start(BLUE)
    proxy.requests.clear()
    for _ in range(3):
        assert await listed(v1, RED) == ["a"]
        assert await listed(v1, BLUE) == []
    assert [each.query["labelSelector"] for each in proxy.requests] == [RED] * 3


async def test_one_that_went_elsewhere_costs_one_question(
    start, listed, patient, proxy, other, namespace
):
    v1 = await start(BLUE)
    await listed(v1, RED)
    await other.delete_namespaced_config_map("a", namespace)
    proxy.requests.clear()
    for _ in range(3):
        assert await listed(v1, RED) == await listed(v1, BLUE) == []
    asked = [each for each in proxy.requests if each.query["labelSelector"] == BLUE]
    assert [each.query["fieldSelector"] for each in asked] == ["metadata.name=a"]

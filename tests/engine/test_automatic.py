"""`cache="auto"`: which watches start, and when they stop."""

import asyncio
import logging

import pytest
from kubernetes_asyncio import client

import kcache
from tests.support import config_map, is_watch, names, status, until


def scopes(api):
    return sorted(each.scope for each in api.statistics().informers)


async def read_until_hit(api, read):
    async def is_hit():
        hits = api.statistics().hits
        await read()
        return api.statistics().hits > hits

    await until(is_hit)


@pytest.fixture
async def filled(other, namespace):
    for n in range(12):
        await other.create_namespaced_config_map(namespace, config_map(f"m{n}", {"n": f"{n % 2}"}))


async def test_200_identical_lists_make_at_most_20_requests(connect, proxy, namespace, filled):
    v1 = client.CoreV1Api(connect())
    for _ in range(200):
        assert len((await v1.list_namespaced_config_map(namespace)).items) == 12
        await asyncio.sleep(0.01)  # The pace is what is tested.
    assert len(proxy.requests) <= 20


async def test_a_one_off_script_opens_no_watch(connect, proxy, namespace, filled):
    v1 = client.CoreV1Api(connect())
    for name in names(await v1.list_namespaced_config_map(namespace)):
        await v1.read_namespaced_config_map(name, namespace)
        await v1.patch_namespaced_config_map(name, namespace, {"data": {"a": "b"}})
        await v1.read_namespaced_config_map(name, namespace)
    await v1.list_namespaced_config_map(namespace)
    assert len(proxy.requests) == 2 + 12 * 3


async def test_the_scope_is_the_narrowest(connect, namespace, filled):
    v1 = client.CoreV1Api(api := connect())
    await read_until_hit(api, lambda: v1.read_namespaced_config_map("m0", namespace))
    await read_until_hit(
        api, lambda: v1.list_namespaced_config_map(namespace, label_selector="n=1")
    )
    assert scopes(api) == [
        f"in namespace {namespace} with metadata.name=m0",
        f"in namespace {namespace} with n=1",
    ]


async def test_many_hot_objects_end_up_on_one_watch(connect, proxy, namespace, filled):
    v1 = client.CoreV1Api(api := connect())
    for n in range(12):
        await read_until_hit(api, lambda: v1.read_namespaced_config_map(f"m{n}", namespace))  # noqa: B023
    await until(lambda: scopes(api) == [f"in namespace {namespace}"] and proxy.open_watches == 1)


async def test_a_huge_collection_is_not_pulled(connect, namespace, filled, monkeypatch):
    monkeypatch.setattr("kcache.engine.automatic.planner.MOST_NARROW_CACHES", 6)
    v1 = client.CoreV1Api(api := connect(cache=kcache.Auto(max_objects=11)))
    for n in range(6):
        await read_until_hit(api, lambda: v1.read_namespaced_config_map(f"m{n}", namespace))  # noqa: B023

    async def is_declined():
        await v1.read_namespaced_config_map("m6", namespace)
        return "too_large" in api.statistics().live_reads

    await until(is_declined)
    assert [each.objects for each in api.statistics().informers] == [1] * 6


async def test_secrets_and_leases_are_never_cached(connect, proxy, namespace):
    v1 = client.CoreV1Api(api := connect(cache=kcache.Auto(after_reads=1)))
    await api.lister("secrets", namespace=namespace)
    for _ in range(5):
        await v1.list_namespaced_secret(namespace)
        await client.CoordinationV1Api(api).list_namespaced_lease(namespace)
    assert api.statistics().live_reads == {"excluded": 10}
    assert len(api.statistics().informers) == 1


async def test_an_idle_watch_stops(connect, proxy, namespace):
    v1 = client.CoreV1Api(api := connect(cache=kcache.Auto(after_reads=1, idle_timeout=0.5)))
    await read_until_hit(api, lambda: v1.list_namespaced_config_map(namespace))
    await until(lambda: not scopes(api) and not proxy.open_watches)
    await read_until_hit(api, lambda: v1.list_namespaced_config_map(namespace))


async def test_without_the_right_to_watch_reads_stay_live(
    connect, proxy, namespace, filled, caplog
):
    proxy.answer(is_watch, 403, status(403, "Forbidden"), times=999)
    v1 = client.CoreV1Api(api := connect())

    async def is_refused():
        assert len((await v1.list_namespaced_config_map(namespace)).items) == 12
        return "refused" in api.statistics().live_reads

    await until(is_refused)
    for n in range(12 * 5):
        await v1.read_namespaced_config_map(f"m{n % 12}", namespace)
    assert (len(proxy.seen("watch", "configmaps")), scopes(api)) == (1, [])
    said = [each.getMessage() for each in caplog.records if each.levelno >= logging.INFO]
    assert len(said) == 1
    assert f"watch configmaps in namespace {namespace}" in said[0]
    assert api.statistics().ready


async def test_an_unwatchable_resource_stays_live(connect, proxy):
    proxy.answer(
        lambda each: "componentstatuses" in each.path,
        200,
        {"metadata": {}, "items": []},
        times=9999,
    )
    v1 = client.CoreV1Api(api := connect())

    async def is_refused():
        await v1.list_component_status()
        return "refused" in api.statistics().live_reads

    await until(is_refused)
    assert not proxy.seen("watch", "componentstatuses")

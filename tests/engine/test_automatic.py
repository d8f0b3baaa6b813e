"""`cache="auto"`: which watches start, and when they stop."""

import asyncio
import functools
import logging
import random

import pytest
from kubernetes_asyncio import client

import kcache
from kcache.util import clock
from tests.support import config_map, create_crd, is_list, names, new_group, status, until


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


@pytest.mark.parametrize("selector", ["metadata.name=m0", "n=1"])
async def test_one_repeated_read_gets_the_narrowest_scope(connect, namespace, filled, selector):
    v1 = client.CoreV1Api(api := connect())
    read = functools.partial(v1.read_namespaced_config_map, "m0", namespace)
    if selector == "n=1":
        read = functools.partial(v1.list_namespaced_config_map, namespace, label_selector=selector)
    await read_until_hit(api, read)
    assert scopes(api) == [f"in namespace {namespace} with {selector}"]


async def test_many_hot_objects_end_up_on_one_watch(connect, proxy, namespace, filled):
    v1 = client.CoreV1Api(api := connect())
    for n in range(12):
        await read_until_hit(api, lambda: v1.read_namespaced_config_map(f"m{n}", namespace))  # noqa: B023
    await until(lambda: scopes(api) == [f"in namespace {namespace}"] and len(proxy.watches) == 1)


async def test_a_huge_collection_is_not_pulled(connect, namespace, filled):
    v1 = client.CoreV1Api(api := connect(cache=kcache.Auto(max_objects=11, max_watches=12)))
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
    await until(lambda: not scopes(api) and not proxy.watches)
    await read_until_hit(api, lambda: v1.list_namespaced_config_map(namespace))


async def test_without_the_right_to_watch_reads_stay_live(
    connect, proxy, namespace, filled, caplog
):
    proxy.faults.respond(403, body=status(403, "Forbidden"), times=None, verb="watch")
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
    proxy.faults.respond(
        200,
        body={"metadata": {}, "items": []},
        times=None,
        where=lambda each: "componentstatuses" in each.path,
    )
    v1 = client.CoreV1Api(api := connect())

    async def is_refused():
        await v1.list_component_status()
        return "refused" in api.statistics().live_reads

    await until(is_refused)
    assert not proxy.seen("watch", "componentstatuses")


@pytest.fixture
def many(fake_apiserver):
    def many(count, namespace="default", prefix="m", **data):
        typed = {"apiVersion": "v1", "kind": "ConfigMap"}
        made = [typed | config_map(f"{prefix}{n}", **data) for n in range(count)]
        for each in made:
            each["metadata"]["namespace"] = namespace
        fake_apiserver.objects.seed(*made)

    return many


@pytest.fixture
def patient_burst(monkeypatch):
    monkeypatch.setattr("kcache.engine.automatic.planner.BURST_WAIT", 30)


@pytest.mark.usefixtures("patient_burst")
@pytest.mark.parametrize(("at_once", "live"), [(False, 23), (True, 12)])
async def test_many_different_reads_wait_for_one_list(kcache_client, many, at_once, live):
    many(200)
    v1 = client.CoreV1Api(kcache_client)
    reads = [v1.read_namespaced_config_map(f"m{n}", "default") for n in range(200)]
    found = await asyncio.gather(*reads) if at_once else [await each for each in reads]
    assert names(found) == [f"m{n}" for n in range(200)]
    assert kcache_client.statistics().live_reads == {"not_cached": live}


@pytest.mark.usefixtures("patient_burst")
async def test_pollers_in_step_wait_for_the_list_with_their_fourth_reads(kcache_client, many):
    many(5)
    read = client.CoreV1Api(kcache_client).read_namespaced_config_map
    for _ in range(4):
        await asyncio.gather(*(read(f"m{n}", "default") for n in range(5)))
    assert kcache_client.statistics().live_reads == {"not_cached": 15}


@pytest.mark.usefixtures("patient_burst")
@pytest.mark.parametrize("objects", [12, 20, 23])
async def test_polling_some_objects_gets_a_cache_as_soon_as_reading_many(
    kcache_client, many, objects
):
    many(objects)
    for n in list(range(objects)) * 4:
        await client.CoreV1Api(kcache_client).read_namespaced_config_map(f"m{n}", "default")
    assert kcache_client.statistics().live_reads == {"not_cached": 24}


@pytest.mark.usefixtures("patient_burst")
async def test_time_in_which_a_burst_blocks_its_own_loop_is_not_waiting(
    kcache_client, many, monkeypatch
):
    many(50)
    v1, now, blocked = client.CoreV1Api(kcache_client), clock.now, 0
    monkeypatch.setattr(clock, "now", lambda: now() + blocked)

    async def read(number):
        nonlocal blocked
        blocked += 1
        return await v1.read_namespaced_config_map(f"m{number}", "default")

    await asyncio.gather(*map(read, range(50)))
    assert kcache_client.statistics().live_reads == {"not_cached": 12}


@pytest.mark.usefixtures("patient_burst")
async def test_events_are_cached_for_a_program_that_follows_them(kcache_client, fake_apiserver):
    v1 = client.CoreV1Api(kcache_client)
    options = {"watch": True, "_preload_content": False}
    watches = [
        await v1.list_namespaced_event(
            "default", field_selector=f"involvedObject.name={n}", **options
        )
        for n in range(50)
    ]
    assert kcache_client.statistics().watch_hits == 39
    for each in watches:
        each.close()


@pytest.mark.usefixtures("patient_burst")
async def test_a_burst_of_watches_is_a_stronger_sign_than_either_alone(kcache_client):
    watch = client.CoreV1Api(kcache_client).list_namespaced_event
    options = {"watch": True, "_preload_content": False}
    opening = [watch("default", field_selector=f"reason={n}", **options) for n in range(50)]
    for each in await asyncio.gather(*opening):
        each.close()
    assert kcache_client.statistics().live_watches == {"not_cached": 6}


async def test_misses_are_no_reason_for_a_cache(kcache_client, fake_apiserver):
    for n in range(40):
        with pytest.raises(client.ApiException, match="404"):
            await client.CoreV1Api(kcache_client).read_namespaced_config_map(f"m{n}", "default")
    assert len(fake_apiserver.requests) == 40


async def test_large_objects_that_nobody_reads_are_not_taken_in(kcache_client, many, monkeypatch):
    monkeypatch.setattr("kcache.engine.automatic.demand._BASE_BYTES", 100_000)
    many(6)
    many(10, prefix="large", blob="x" * 100_000)
    v1 = client.CoreV1Api(kcache_client)
    for n in range(6):
        read = functools.partial(v1.read_namespaced_config_map, f"m{n}", "default")
        await read_until_hit(kcache_client, read)
    await until(lambda: [each.objects for each in kcache_client.statistics().informers] == [1] * 6)


@pytest.mark.kcache_client(cache=kcache.Auto(after_reads=1, max_bytes=20_000, idle_timeout=100))
async def test_a_cache_that_outgrows_the_clients_bound_is_dropped(kcache_client, many, monkeypatch):
    monkeypatch.setattr("kcache.engine.automatic.caches._REVIEW_INTERVAL", 0.01)
    v1 = client.CoreV1Api(kcache_client)
    await read_until_hit(kcache_client, lambda: v1.list_namespaced_config_map("default"))
    many(100)
    await until(lambda: not scopes(kcache_client))
    assert len((await v1.list_namespaced_config_map("default")).items) == 100
    assert kcache_client.statistics().live_reads["too_large"] == 1


@pytest.mark.kcache_client(cache=kcache.Auto(after_reads=1, max_watches=2))
async def test_the_number_of_watches_is_bounded_across_resources(kcache_client):
    v1 = client.CoreV1Api(kcache_client)
    for read in (v1.list_node, v1.list_namespace):
        await read_until_hit(kcache_client, read)
    for _ in range(5):
        await v1.list_persistent_volume()
    assert "too_large" in kcache_client.statistics().live_reads
    assert len(scopes(kcache_client)) == 2


async def test_a_scope_that_hangs_holds_up_no_other(
    kcache_client, fake_apiserver, many, monkeypatch
):
    monkeypatch.setattr("kcache.engine.automatic.planner.BURST_WAIT", 0.01)
    many(30, "slow")
    many(1)
    fake_apiserver.faults.hang(verb=["list", "watch"], namespace="slow")
    v1 = client.CoreV1Api(kcache_client)
    for n in range(30):
        await v1.read_namespaced_config_map(f"m{n}", "slow")
    await read_until_hit(kcache_client, lambda: v1.read_namespaced_config_map("m0", "default"))


@pytest.mark.parametrize("may_read_api_services", [True, False])
async def test_an_aggregated_api_stays_live(connect, proxy, stock, may_read_api_services):
    group = new_group()
    await create_crd(stock, group)
    service = (
        (200, {"spec": {"service": {"name": "absent"}}}) if may_read_api_services else (403, b"")
    )
    proxy.faults.respond(
        service[0], body=service[1], times=None, where=lambda each: "/apiservices/" in each.path
    )
    proxy.faults.respond(
        200,
        body={"metadata": {"resourceVersion": "1"}, "items": []},
        times=None,
        where=is_list("widgets"),
    )
    custom = client.CustomObjectsApi(api := connect())

    async def is_refused():
        await custom.list_cluster_custom_object(group, "v1", "widgets")
        return "refused" in api.statistics().live_reads

    await until(is_refused)
    assert not proxy.seen("watch", "widgets")


async def test_a_custom_resource_is_cached_without_the_right_to_read_api_services(
    connect, proxy, stock
):
    group = new_group()
    await create_crd(stock, group)
    proxy.faults.respond(403, body=b"", times=None, where=lambda each: "/apiservices/" in each.path)
    custom = client.CustomObjectsApi(api := connect())
    await read_until_hit(api, lambda: custom.list_cluster_custom_object(group, "v1", "widgets"))
    assert scopes(api) == ["in all namespaces"]


@pytest.mark.kcache_client(cache=kcache.Auto(after_reads=1, idle_timeout=0.5))
async def test_a_cache_still_ends_after_the_program_has_cancelled_every_task(kcache_client):
    read = client.CoreV1Api(kcache_client).list_node
    await read_until_hit(kcache_client, read)
    ours = [task for task in asyncio.all_tasks() if task.get_name().startswith("kcache ")]
    for task in ours:
        task.cancel()
    await asyncio.wait(ours)
    await read()
    await until(lambda: not scopes(kcache_client))


def weight(api):
    """Of kcache's own requests, less what they have saved."""
    return sum(each.spent - each.saved for each in api.statistics().traffic.values())


def noise(size, seed=0):
    return random.Random(seed).randbytes(size // 2).hex()


async def test_a_probe_with_a_limit_does_not_fetch_everything(kcache_client, many):
    many(1, prefix="a")
    many(20, prefix="large", blob=noise(400_000))
    for _ in range(16):
        await client.CoreV1Api(kcache_client).list_config_map_for_all_namespaces(limit=1)
    await until(lambda: not scopes(kcache_client))
    assert 0 < weight(kcache_client) < 16 * 20_000 + 500_000


async def test_a_busy_neighbour_narrows_the_cache(kcache_client, fake_apiserver, many):
    many(5)
    v1 = client.CoreV1Api(kcache_client)

    async def poll_until(wanted):
        async def poll():
            for n in range(5):
                await v1.read_namespaced_config_map(f"m{n}", "default")
            return scopes(kcache_client) == wanted

        await until(poll)

    await poll_until(["in namespace default"])
    many(40, prefix="busy", blob=noise(100_000))
    await until(lambda: not scopes(kcache_client))
    await poll_until([f"in namespace default with metadata.name=m{n}" for n in range(5)])


async def test_a_watch_that_is_renewed_from_scratch_gets_a_cache(kcache_client, many):
    many(5, blob=noise(100_000))

    async def renew():
        watch = client.CoreV1Api(kcache_client).list_namespaced_config_map
        async with await watch("default", watch=True, _preload_content=False) as reply:
            lines = 0
            while lines < 5:
                lines += (await reply.content.readany()).count(b"\n")
        return kcache_client.statistics().watch_hits

    await until(renew)
    assert kcache_client.statistics().traffic["configmaps"].saved_bytes > 500_000


@pytest.mark.parametrize("name", ["-configmaps", "-cm", "-ConfigMap", "-configmaps.v1."])
async def test_an_excluded_resource_stays_live_even_beside_a_lister(connect, namespace, name):
    v1 = client.CoreV1Api(api := connect(cache=["auto", name]))
    await api.lister("configmaps")

    async def is_excluded():
        await v1.list_namespaced_config_map(namespace)
        return "excluded" in api.statistics().live_reads

    await until(is_excluded)
    assert api.statistics().hits == 0
    await read_until_hit(api, lambda: v1.list_namespaced_pod(namespace))


async def test_the_cost_of_a_named_cache_is_shown(connect, proxy, namespace, filled):
    api = connect(cache=[kcache.Cached("configmaps", namespace=namespace)])
    body = await client.CoreV1Api(api).list_namespaced_config_map(namespace, _preload_content=False)
    await until(lambda: proxy.watches)
    traffic = api.statistics().traffic
    assert sum(each.spent_requests for each in traffic.values()) == len(proxy.requests)
    maps = traffic["configmaps"]
    assert (maps.saved_requests, maps.saved_bytes) == (1, len(await body.read()))
    assert maps.spent_bytes > 0


async def test_a_watch_does_not_shrink_the_memory_that_its_list_earned(
    kcache_client, many, monkeypatch
):
    monkeypatch.setattr("kcache.engine.automatic.demand._BASE_BYTES", 1000)
    monkeypatch.setattr("kcache.engine.automatic.caches._REVIEW_INTERVAL", 0)
    many(10, blob=noise(10_000))
    read = functools.partial(client.CoreV1Api(kcache_client).list_namespaced_config_map, "default")
    await read_until_hit(kcache_client, read)
    version = (await read()).metadata.resource_version
    async with await read(watch=True, resource_version=version, _preload_content=False) as watch:
        many(1, prefix="new")
        assert b"new0" in await watch.content.readline()
        assert scopes(kcache_client) == ["in namespace default"]


async def test_later_pages_count_towards_a_cache(kcache_client, many):
    many(30)

    async def read():
        v1, token = client.CoreV1Api(kcache_client), ""
        while token is not None:
            page = await v1.list_namespaced_config_map("default", limit=1, _continue=token)
            token = page.metadata._continue

    await read_until_hit(kcache_client, read)
    await read()
    assert kcache_client.statistics().informers[0].balance > 29 * 20_000

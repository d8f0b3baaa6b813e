import asyncio

import pytest
from kubernetes_asyncio.client import V1ConfigMap, V1Secret

import kcache
from kcache.controller import Controller, Key, LeaderElection
from tests.controller.support import Calls, manifest, running
from tests.support import until

ONLY_SHARED = {"field_selector": "metadata.name=shared"}


def shared(cluster=None):
    return Key("shared", "default", cluster=cluster)


async def test_keys_name_their_cluster_as_clusters_come_and_go(fleet, servers):
    controller = Controller(fleet, V1ConfigMap, calls := Calls(), **ONLY_SHARED)
    controller.watch(V1Secret, lambda secret: shared())
    async with running(controller.run()):
        await until(lambda: set(calls.keys) == {shared("eu"), shared("us")})
        await fleet.leave("us")
        with pytest.raises(kcache.UsageError, match="not running in cluster 'us'"):
            controller.get(shared("us"))
        await fleet.join("ap", servers["us"].configuration)
        await until(lambda: len(calls.keys) == 3)
        servers["eu"].objects.create(manifest("s", kind="Secret"))
        await until(lambda: len(calls.keys) == 4)
        assert controller.get(shared("ap")).metadata.name == "shared"
        with pytest.raises(ValueError, match="needs a cluster"):
            controller.enqueue(shared())
    assert calls.keys[2:] == [shared("ap"), shared("eu")]


async def test_clusters_that_hang_take_no_worker_from_the_others(fleet, servers, fake_apiserver):
    async def hang_in_eu(key):
        await asyncio.sleep(3600 * (key.cluster == "eu"))

    fake_apiserver.faults.hang()
    await fleet.join("never-syncs", fake_apiserver.configuration)
    controller = Controller(fleet, V1ConfigMap, calls := Calls(hang_in_eu), workers=1, grace=0)
    async with controller, running(controller.run()):
        await until(lambda: len(calls.keys) == 3)
        servers["us"].objects.create(manifest("new"))
        await until(lambda: Key("new", "default", cluster="us") in calls.keys)
        assert controller.statistics().queue.depth == 1
        await fleet.leave("eu")
        await until(lambda: not controller.statistics().queue.running)
        assert controller.statistics().queue.depth == 0


async def test_a_hub_s_controller_follows_objects_in_a_fleet(
    fleet, servers, fake_apiserver, kcache_client
):
    controller = Controller(kcache_client, V1Secret, calls := Calls())
    controller.watch(V1ConfigMap, lambda item: Key(item.metadata.name), api=fleet)
    async with running(controller.run()):
        await until(lambda: set(calls.keys) == {Key("eu"), Key("us"), Key("shared")})
        await fleet.leave("us")
        await until(lambda: calls.names.count("us") == 2)
    assert calls.names.count("eu") == 1


async def test_a_fleet_s_controller_follows_objects_in_a_hub(fleet, fake_apiserver, kcache_client):
    controller = Controller(fleet, V1ConfigMap, calls := Calls(), **ONLY_SHARED)
    controller.watch(V1Secret, lambda _: [shared(name) for name in fleet], api=kcache_client)
    async with running(controller.run()):
        await until(lambda: len(calls.keys) == 2)
        fake_apiserver.objects.create(manifest("s", kind="Secret"))
        await until(lambda: len(calls.keys) == 4)
    assert set(calls.keys[2:]) == {shared("eu"), shared("us")}


async def test_a_cluster_rejoins_only_after_its_reconciles_have_ended(fleet, servers):
    gate = asyncio.Event()

    async def wait(key):
        await gate.wait()

    controller = Controller(fleet, V1ConfigMap, calls := Calls(wait), grace=3600, **ONLY_SHARED)
    async with running(controller.run()), asyncio.TaskGroup() as group:
        await until(lambda: len(calls.keys) == 2)
        group.create_task(fleet.leave("eu"))
        group.create_task(fleet.join("eu", servers["eu"].configuration))
        await until(lambda: controller.statistics().workers == 1)
        assert "eu" not in fleet
        gate.set()
        await until(lambda: calls.keys.count(shared("eu")) == 2)


async def test_a_reconcile_may_send_its_own_cluster_away(fleet):
    controller = Controller(fleet, V1ConfigMap, lambda key: fleet.leave(key.cluster), grace=0)
    task = asyncio.create_task(controller.run())
    await until(lambda: not fleet)
    await fleet.close()
    with pytest.raises(kcache.UsageError, match="was closed"):
        await task


async def test_a_lost_lease_stops_clusters_that_joined_later_with_no_grace(
    fleet, servers, fake_apiserver, kcache_client
):
    calls = Calls(lambda key: asyncio.sleep(3600))
    controller = Controller(fleet, V1ConfigMap, calls, grace=3600)
    timing = {"lease_duration": 7200, "renew_deadline": 100, "retry_period": 0.02}
    election = LeaderElection(kcache_client, "leader", namespace="default", **timing)
    async with running(election.run(controller.run)):
        await until(lambda: len(calls.keys) == 2)
        await fleet.join("ap", servers["eu"].configuration)
        await until(lambda: len(calls.keys) == 3)
        body = {"spec": {"holderIdentity": "other"}}
        fake_apiserver.objects.patch("leases", "leader", "default", body=body)
        await until(lambda: not any(each.informers for each in fleet.statistics().values()))
    assert len(calls.keys) == 3


@pytest.mark.parametrize("turns", [1, 2, 5, 20])
async def test_cancelling_close_ends_the_grace_period_and_still_closes_the_clients(fleet, turns):
    controller = Controller(
        fleet, V1ConfigMap, calls := Calls(lambda key: asyncio.sleep(3600)), grace=3600
    )
    task, clients = asyncio.create_task(controller.run()), list(fleet.values())
    await until(lambda: len(calls.keys) == 2)
    async with running(fleet.close()) as closing:
        for _ in range(turns):
            await asyncio.sleep(0)
    assert closing.cancelled()
    assert all(api.rest_client.pool_manager.closed for api in clients)
    with pytest.raises(kcache.UsageError, match="was closed"):
        await task

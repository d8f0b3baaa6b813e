"""Drains against the real disruption controller. The test plays kubelet, scheduler and disks."""

import asyncio

import pytest

from kcache.testing import ControlPlane
from tests.drain.scene import codes, owner, short
from tests.support import until

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def cluster():
    with ControlPlane(controllers=["disruption"]) as plane:
        yield plane


async def replica_set(scene, app, replicas, **budget):
    """Gives what makes a pod its own. The controller looks the owner up by UID."""
    made = await scene.replica_set(app, replicas=replicas)
    await scene.budget(app, app=app, spec=budget, status=False)
    owners = [owner(name=app, uid=made["metadata"]["uid"])]
    return {"app": app, "metadata": {"ownerReferences": owners}}


async def until_healthy(scene, app, count):
    async def is_counted():
        return (await scene.get(f"{scene.budgets}/{app}"))["status"]["currentHealthy"] == count

    await until(is_counted)


@pytest.mark.parametrize("budget", [{"maxUnavailable": 1}, {"minAvailable": 5}])
async def test_two_drains_roll_through_one_budget_with_no_refusal(scene, budget):
    web = await replica_set(scene, "web", 6, **budget)
    for number in range(6):
        await scene.pod(f"old-{number}", **web, nodeName=(scene.node, scene.other_node)[number % 2])
    await until_healthy(scene, "web", 6)
    drains = [scene.start(), scene.start(scene.other_node)]
    for number in range(1, 7):
        await until(lambda: sum(len(d.pods("gone")) for d in drains) >= number)  # noqa: B023
        await until_healthy(scene, "web", 5)
        await scene.settle()
        assert scene.evictions == {201: number}
        await scene.pod(f"new-{number}", **web, nodeName="spare")
    for result in await asyncio.gather(*drains):
        assert (len(result.evicted), result.warnings) == (3, ())


async def test_a_wide_budget_is_used_in_full_and_no_further(scene):
    web = await replica_set(scene, "web", 12, maxUnavailable="50%")
    for number in range(12):
        await scene.pod(f"old-{number}", **web)
    await until_healthy(scene, "web", 12)
    drain = scene.start()
    await drain.until(lambda: len(drain.pods("gone")) >= 6)
    await until_healthy(scene, "web", 6)
    await scene.settle()
    assert scene.evictions == {201: 6}
    for number in range(6):
        await scene.pod(f"new-{number}", **web, nodeName="spare")
    assert len((await drain).evicted) == 12


async def test_a_hopeless_budget_blocks_until_it_is_mended(scene):
    await scene.pod("a", **await replica_set(scene, "web", 1, maxUnavailable=0))
    await until_healthy(scene, "web", 1)
    error = await scene.start(timeout=0.2).fails("timeout")
    assert codes(error.result.blocked) == {"a": "budget_never_allows"}
    drain = scene.start()
    await drain.blocked("a", "budget_never_allows")
    await scene.patch(f"{scene.budgets}/web", {"spec": {"maxUnavailable": 1}})
    await drain
    assert scene.evictions == {201: 1}


async def test_a_budget_that_the_controller_cannot_compute_says_so(scene):
    await scene.pod("orphan")  # Its ReplicaSet does not exist.
    await scene.budget(status=False)
    drain = scene.start()
    await drain.blocked("orphan", "budget_broken")
    assert "found no controllers" in drain.reason("orphan").message


async def test_volumes_move_in_order_of_priority_under_a_budget(scene):
    db = await replica_set(scene, "db", 3, maxUnavailable=2)
    for name, priority in (("low", 1), ("high", 30), ("middle", 20)):
        await scene.volume(name)
        await scene.pod(name, **db, claims=[name], **await scene.priority(priority))
    await until_healthy(scene, "db", 3)
    drain = scene.start()
    for count, name in enumerate(("high", "middle", "low"), 1):
        await drain.seen("gone", name)
        await scene.pod(name, **db, claims=[name], nodeName=scene.other_node)
        await until_healthy(scene, "db", 3)  # So only the volume holds the next pod back.
        await scene.detach(name)
        await drain.seen("detached", name)
        await scene.settle()
        assert scene.evictions == {201: count}
        await scene.attach(name, scene.other_node)
    assert short((await drain).evicted) == ["high", "middle", "low"]
    assert await scene.remaining() == ["high", "low", "middle"]

"""`delete_when_stuck`, and that nothing is deleted without it."""

import pytest

from kcache.drain import Drainer
from tests.drain.scene import ago, codes, fake_only, owner, short


def condition(kind, status, seconds):
    return [{"type": kind, "status": status, "lastTransitionTime": ago(seconds)}]


@pytest.fixture
async def blocked(scene):
    await scene.volume("data")
    await scene.pod("a", claims=["data"], terminationGracePeriodSeconds=30)
    await scene.budget()


async def test_the_timeout_deletes_pods_and_then_their_attachments(scene, blocked):
    await scene.volume("logs")
    await scene.pod("agent", claims=["logs"], metadata={"ownerReferences": [owner("DaemonSet")]})
    await scene.attach("data", scene.other_node, done=False)
    result = await (drain := scene.start(timeout=0.05, delete_when_stuck=True))
    assert (short(result.deleted), result.evicted, result.blocked) == (["a"], (), {})
    assert result.deleted_attachments == (f"{scene.node}-data",)
    assert (await scene.remaining(), await scene.attached()) == (["agent"], ["logs"])
    steps = ("stuck", "deleted", "attachment_deleted")
    assert tuple(event.type for event in drain.events if event.type in steps) == steps


@pytest.mark.parametrize(
    "state", [("Ready", "False"), ("Ready", "Unknown"), ("ReadonlyFilesystem", "True")]
)
async def test_a_long_unhealthy_node_is_stuck_only_for_those_who_opt_in(scene, blocked, state):
    await scene.set_node_status(conditions=condition(*state, 301))
    await scene.start(timeout=0.05).fails("timeout")
    assert (await scene.remaining(), await scene.attached()) == (["a"], ["data"])
    assert short((await scene.start(delete_when_stuck=True)).deleted) == ["a"]
    assert await scene.attached() == []


@pytest.mark.parametrize(
    "state", [("Ready", "False", 10), ("Ready", "True", 999), ("ReadonlyFilesystem", "False", 999)]
)
async def test_other_nodes_are_not_stuck(scene, blocked, state):
    await scene.set_node_status(conditions=condition(*state))
    await scene.start(delete_when_stuck=True).blocked("a", "budget")
    await scene.settle()
    assert await scene.remaining() == ["a"]


async def test_a_node_becomes_stuck_by_staying_unhealthy(scene, blocked):
    drain = scene.start(delete_when_stuck=True)
    await drain.blocked("a", "budget")
    await scene.set_node_status(conditions=condition("Ready", "Unknown", 298.7))
    assert short((await drain).deleted) == ["a"]


@pytest.mark.parametrize("when", ["before", "during"])
async def test_a_deleted_node_is_stuck(scene, blocked, when):
    if when == "during":
        await (drain := scene.start(delete_when_stuck=True)).blocked("a", "budget")
    await scene.delete(f"/api/v1/nodes/{scene.node}")
    if when == "before":
        drain = scene.start(delete_when_stuck=True)
    assert short((await drain).deleted) == ["a"]


async def test_a_finalizer_still_fails_the_drain(scene, monkeypatch):
    monkeypatch.setattr("kcache.drain.node_drain._TIME_TO_DELETE", (0.3, 0.3))
    await scene.pod("a", metadata={"finalizers": ["example.com/hold"]})
    await scene.delete(f"{scene.pods}/a")
    result = (await scene.start(timeout=0.05, delete_when_stuck=True).fails("timeout")).result
    assert (codes(result.blocked), result.deleted) == ({"a": "terminating"}, ())


@fake_only
async def test_nothing_is_deleted_on_the_word_of_a_stale_cache(scene, cluster, blocked):
    await scene.set_node_status(conditions=condition("Ready", "False", 999))
    await Drainer(scene.api).cordon(scene.node)
    async with Drainer(scene.api):
        cluster.faults.hold_watches(resource="nodes")
        await scene.set_node_status(conditions=condition("Ready", "True", 0))
        drain = scene.start(delete_when_stuck=True)
        await drain.blocked("a", "budget")
        assert not cluster.requests.matching(verb="delete")


@fake_only
async def test_deletes_carry_uids_and_are_retried(scene, cluster, blocked):
    uids = {
        cluster.objects.list(kind)[0]["metadata"]["uid"] for kind in ("po", "volumeattachments")
    }
    for resource in ("pods", "volumeattachments"):
        cluster.faults.respond(500, verb="delete", resource=resource)
    await scene.start(timeout=0.05, delete_when_stuck=True, retry_interval=0.1)
    deletes = cluster.requests.matching(verb="delete")
    assert [each.status for each in deletes] == [500, 200, 500, 200]
    assert {each.json()["preconditions"]["uid"] for each in deletes} == uids


async def test_a_dry_run_warns_that_pods_would_be_deleted(scene, blocked):
    await scene.set_node_status(conditions=condition("Ready", "False", 999))
    result = await scene.start(delete_when_stuck=True, dry_run=True)
    assert "pods would be deleted past their budgets" in result.warnings[0]
    assert await scene.remaining() == ["a"]


@fake_only
async def test_an_uncordon_that_the_cache_missed_still_prevents_deletion(scene, cluster, blocked):
    await Drainer(scene.api).cordon(scene.node)
    async with Drainer(scene.api):
        cluster.faults.hold_watches(resource="nodes")
        with cluster.faults.hang(applied=True, times=1, verb="get", resource="nodes") as held:
            drain = scene.start(timeout=0.05, delete_when_stuck=True)
            await drain.until(lambda: held.hits)
            await scene.patch(f"/api/v1/nodes/{scene.node}", {"spec": {"unschedulable": False}})
        await drain.fails("uncordoned")
    assert await scene.remaining() == ["a"]

"""Pods with attached volumes leave one at a time."""

import pytest

from tests.drain.scene import DRIVER, codes, short

NFS = {"nfs": {"server": "nfs.example", "path": "/"}}
SLOW = {"terminationGracePeriodSeconds": 30}


async def with_volumes(scene, *names):
    for name in names:
        await scene.volume(name)
        await scene.pod(name, app=name, claims=[name])


async def test_highest_priority_first_each_after_detach_and_reattach(scene):
    for name, priority in (("low", 1), ("high", 30), ("middle", 20)):
        await scene.volume(name)
        await scene.pod(name, claims=[name], **await scene.priority(priority))
    await scene.pod("plain")
    drain, expected = scene.start(), {"plain"}

    async def nothing_else_goes():
        await scene.settle()
        assert set(drain.pods("evicted")) == expected
        assert not drain.task.done()

    for name in ("high", "middle", "low"):
        expected.add(name)
        await drain.seen("gone", *expected)
        await nothing_else_goes()
        await scene.detach(name)
        await scene.attach(name, scene.other_node, done=False)
        await drain.seen("detached", name)
        await nothing_else_goes()
        await scene.finish_attaching(name, scene.other_node)
    assert not (await drain).warnings
    assert drain.pods("reattached") == ["high", "middle", "low"]


async def test_a_blocked_pod_lets_the_next_go_first(scene):
    await with_volumes(scene, "a", "b")
    await scene.budget(app="a")
    drain = scene.start()
    await drain.seen("gone", "b")
    await scene.set_budget(allowed=1)
    await drain.blocked("a", "queued")
    await scene.move("b")
    await drain.seen("gone", "a")
    await scene.move("a")
    assert short((await drain).evicted) == ["b", "a"]


async def test_no_turns_for_volumes_that_are_shared_or_never_attach(scene):
    await scene.volume("nfs", attached=False, **NFS)
    await scene.volume("driverless", attached=False)
    for name in ("shared", "everywhere"):
        await scene.volume(name)
    await scene.attach("everywhere", scene.other_node)
    claims = ["nfs", "driverless", "shared", "shared", "everywhere", "missing"]
    for number, claim in enumerate(claims):
        await scene.pod(f"p{number}", claims=[claim])
    drain = scene.start()
    await drain.seen("gone", *(f"p{number}" for number in range(6)))
    for name in ("shared", "everywhere"):
        await scene.settle()
        assert not drain.task.done()
        await scene.detach(name)
    result = await drain
    assert (len(result.evicted), result.warnings) == (6, ())


async def test_forty_volumes_are_each_tracked_from_state(scene):
    claims = [f"v{number}" for number in range(40)]
    for claim in claims:
        await scene.volume(claim)
    await scene.pod("a", claims=claims)
    drain = scene.start()
    await drain.seen("gone", "a")
    for claim in claims[1:]:  # They attach elsewhere before the last has detached.
        await scene.move(claim)
    await scene.settle()
    assert not drain.pods("detached")
    await scene.move(claims[0])
    assert not (await drain).warnings


@pytest.mark.parametrize("kind", ["csi", "in-tree"])
async def test_the_nodes_status_counts_where_there_is_no_attachment(scene, kind):
    if kind == "csi":
        await scene.volume("a", attached=False)
        name = f"kubernetes.io/csi/{DRIVER}^{scene.volume_name('a')}"
    else:
        await scene.volume("a", attached=False, gcePersistentDisk={"pdName": scene.node})
        name = f"kubernetes.io/gce-pd/{scene.node}"
    listed, lookalike = {"name": name, "devicePath": ""}, {"name": f"{name}0", "devicePath": ""}
    await scene.set_node_status(volumesAttached=[listed, lookalike])
    await scene.pod("a", claims=["a"])
    drain = scene.start()
    await drain.seen("gone", "a")
    await scene.settle()
    assert not drain.pods("detached")
    await scene.set_node_status(volumesAttached=[lookalike])
    await drain.seen("detached", "a")
    await scene.set_node_status(scene.other_node, volumesAttached=[listed])
    assert not (await drain).warnings


async def test_a_late_reattachment_is_only_a_warning(scene):
    await with_volumes(scene, "a")
    drain = scene.start(reattach_timeout=0.05)
    await drain.seen("gone", "a")
    await scene.detach("a")
    (warning,) = (await drain).warnings
    assert warning.endswith(f"/a: not attached to another node: {scene.volume_name('a')}")


async def test_a_volume_that_never_detaches_frees_the_next_pod_and_fails_the_drain(scene):
    await with_volumes(scene, "a", "b")
    result = (await scene.start(detach_timeout=0.05).fails("volumes_attached")).result
    assert short(result.evicted) == ["a", "b"]
    assert codes(result.blocked) == {"a": "volume_detaching", "b": "volume_detaching"}
    assert await scene.attached() == ["a", "b"]
    await scene.detach("a")
    retry = await scene.start(detach_timeout=0.05).fails("volumes_attached")
    assert str(retry).endswith(f"have not detached: {scene.volume_name('b')}")
    await scene.detach("b")
    assert not (await scene.start()).warnings


async def test_a_retry_also_minds_a_volume_that_only_the_node_lists(scene):
    await scene.volume("a", attached=False)
    name = f"kubernetes.io/csi/{DRIVER}^{scene.volume_name('a')}"
    await scene.set_node_status(volumesAttached=[{"name": name, "devicePath": ""}])
    await scene.start(detach_timeout=0.05).fails("volumes_attached")
    error = await scene.start(timeout=0.05).fails("timeout")
    assert f"still attached: {scene.volume_name('a')}" in str(error)


async def test_the_volume_of_a_pod_that_stays_may_stay(scene):
    await with_volumes(scene, "a")
    assert not (await scene.start(pod_selector="app=other")).warnings


async def test_the_grace_period_adds_to_the_time_to_detach(scene):
    await scene.volume("a")
    await scene.pod("a", claims=["a"], **SLOW)
    await with_volumes(scene, "b")
    drain = scene.start(detach_timeout=0)
    await drain.seen("evicted", "a")
    await scene.settle()
    assert drain.pods("evicted") == ["a"]


@pytest.mark.parametrize("case", ["ephemeral", "unmanaged", "claim deleted"])
async def test_no_reattachment_is_awaited_if_none_can_come(scene, case):
    await scene.volume("a-data")
    if case == "ephemeral":
        spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
        volume = {"name": "data", "ephemeral": {"volumeClaimTemplate": {"spec": spec}}}
        await scene.pod("a", volumes=[volume])
    else:
        metadata = {"ownerReferences": []} if case == "unmanaged" else {}
        await scene.pod("a", claims=["a-data"], metadata=metadata)
    drain = scene.start(allow_unmanaged=True)
    await drain.seen("gone", "a")
    await scene.detach("a-data")
    await drain.seen("detached", "a")
    if case == "claim deleted":
        await scene.delete(f"{scene.claims}/a-data")
    assert not (await drain).warnings


@pytest.mark.parametrize("first_is_gone", [False, True])
async def test_a_second_run_keeps_the_order_of_a_cancelled_one(scene, first_is_gone):
    await scene.volume("a")
    await scene.pod("a", claims=["a"], **SLOW)
    await with_volumes(scene, "b")
    drain = scene.start()
    await drain.seen("evicted", "a")
    await drain.cancel()
    if first_is_gone:
        await scene.delete(f"{scene.pods}/a")
    await scene.settle()
    drain = scene.start()
    await drain.blocked("b", "queued")
    if not first_is_gone:
        await scene.delete(f"{scene.pods}/a")
    await scene.move("a")
    await drain.seen("gone", "b")
    await scene.move("b")
    assert not (await drain).warnings
    assert scene.evictions == {201: 2}


async def test_the_volume_of_a_pod_that_finishes_by_itself_need_only_detach(scene):
    await with_volumes(scene, "job")
    await scene.budget(app="job")
    drain = scene.start()
    await drain.blocked("job", "budget")
    await scene.set_pod_status("job", phase="Succeeded", ready=False)
    await drain.seen("gone", "job")
    await scene.detach("job")
    assert not (await drain).warnings

"""Which pods a drain removes, and how it ends."""

import pytest

import kcache
from kcache.drain import Drainer
from tests.drain.scene import codes, fake_only, owner, short

EMPTY_DIR = {"volumes": [{"name": "scratch", "emptyDir": {}}]}
UNMANAGED = {"metadata": {"ownerReferences": []}}
DAEMON = {"metadata": {"ownerReferences": [owner("DaemonSet")]}}
MIRROR = {"metadata": {"ownerReferences": [], "annotations": {"kubernetes.io/config.mirror": "x"}}}
SLOW = {"terminationGracePeriodSeconds": 30}


@pytest.mark.parametrize("cache", ["auto", None, ["pods", "nodes"]])
async def test_drains_one_node_whatever_the_client_caches(scene, cluster, cache):
    await scene.pod("a")
    await scene.pod("b")
    await scene.pod("elsewhere", nodeName=scene.other_node)
    async with kcache.ApiClient(cluster.configuration, cache=cache, discovery_cache=None) as api:
        result = await Drainer(api).drain(scene.node)
        assert sum(api.statistics().live_reads.values()) == 3  # The node, and its pods twice.
    assert sorted(result.evicted) == [f"{scene.namespace}/a", f"{scene.namespace}/b"]
    assert not (result.blocked or result.skipped or result.deleted or result.warnings)
    assert await scene.remaining() == ["elsewhere"]
    assert await scene.is_cordoned()


async def test_events_tell_the_story_in_order(scene):
    await scene.pod("a")
    await scene.pod("agent", **DAEMON)
    await (drain := scene.start())
    assert [(event.type, event.remaining) for event in drain.events] == [
        ("cordoned", 0),
        ("found", 1),
        ("skipped", 1),
        ("evicted", 1),
        ("gone", 0),
        ("drained", 0),
    ]
    assert str(drain.events[3]) == f"{scene.node}: {scene.namespace}/a: evicted"


async def test_skips_daemons_and_mirrors_and_removes_any_finished_pod(scene):
    await scene.pod("agent", **DAEMON, **EMPTY_DIR)
    await scene.pod("static", **MIRROR)
    await scene.pod("done", phase="Succeeded", **UNMANAGED, **EMPTY_DIR)
    await scene.pod("dead-agent", phase="Failed", **DAEMON)
    result = await scene.start()
    assert codes(result.skipped) == {"agent": "daemon_set", "static": "mirror"}
    assert await scene.remaining() == ["agent", "static"]


async def test_a_daemon_set_of_another_group_is_an_ordinary_owner(scene):
    kruise = owner("DaemonSet") | {"apiVersion": "apps.kruise.io/v1alpha1"}
    await scene.pod("agent", metadata={"ownerReferences": [kruise]})
    assert short((await scene.start(check_daemon_sets=True)).evicted) == ["agent"]


@fake_only
async def test_a_reason_says_whether_an_eviction_was_sent(scene, cluster):
    await scene.pod("a")
    await scene.pod("bare", **UNMANAGED)
    error = await scene.start().fails("pods_refused")
    assert "/a: the drain has not asked the server to remove it" in str(error)
    cluster.faults.hang(resource="pods/eviction")
    error = await scene.start(allow_unmanaged=True, timeout=0.05).fails("timeout")
    assert "/a: the server has not answered" in str(error)


async def test_selector_and_skip_finished(scene):
    await scene.pod("a")
    await scene.pod("db", app="db", **EMPTY_DIR)
    await scene.pod("done", phase="Succeeded")
    result = await scene.start(pod_selector="app in (web)", skip_finished=True)
    assert codes(result.skipped) == {"db": "not_selected", "done": "finished"}
    assert await scene.remaining() == ["db", "done"]


@pytest.mark.parametrize(
    ("pod", "code", "option"),
    [
        (EMPTY_DIR, "empty_dir", "allow_empty_dir"),
        (UNMANAGED, "unmanaged", "allow_unmanaged"),
        (DAEMON, "daemon_set", "skip_daemon_sets"),
    ],
)
async def test_refuses_before_evicting_anything(scene, pod, code, option):
    await scene.pod("a")
    await scene.pod("precious", **pod)
    error = await scene.start(delete_when_stuck=True, **{option: False}).fails("pods_refused")
    assert codes(error.result.blocked) == {"precious": code, "a": "queued"}
    assert f"{scene.namespace}/precious" in str(error)
    assert await scene.remaining() == ["a", "precious"]
    await scene.start(**{option: True})
    assert await scene.remaining() == (["precious"] if pod is DAEMON else [])


async def test_waits_for_termination_and_sends_the_grace_period(scene):
    await scene.pod("a", **SLOW)
    drain = scene.start(grace_period=7)
    await drain.seen("evicted", "a")
    assert (await scene.get(f"{scene.pods}/a"))["metadata"]["deletionGracePeriodSeconds"] == 7
    await scene.settle()
    assert not drain.task.done()
    await scene.delete(f"{scene.pods}/a")
    assert short((await drain).evicted) == ["a"]
    assert scene.evictions == {201: 1}


async def test_a_pod_that_stays_terminating_times_out_or_is_skipped(scene):
    await scene.pod("a", metadata={"finalizers": ["example.com/hold"]})
    await scene.delete(f"{scene.pods}/a")
    error = await scene.start(timeout=0.05).fails("timeout")
    assert codes(error.result.blocked) == {"a": "terminating"}
    assert "example.com/hold" in str(error)
    result = await scene.start(skip_terminating_after=0.2)
    assert codes(result.skipped) == {"a": "terminating"}
    assert scene.evictions == {}


async def test_a_pod_that_lands_meanwhile_is_drained_too(scene):
    await scene.pod("a", **SLOW)
    drain = scene.start()
    await drain.seen("evicted", "a")
    await scene.pod("late")
    await drain.seen("gone", "late")
    await scene.delete(f"{scene.pods}/a")
    assert short((await drain).evicted) == ["late", "a"]


async def test_a_late_pod_that_needs_permission_stays(scene):
    await scene.pod("a", **SLOW)
    drain = scene.start()
    await drain.seen("evicted", "a")
    await scene.pod("late", **EMPTY_DIR)
    await drain.blocked("late", "empty_dir")
    await scene.delete(f"{scene.pods}/a")
    result = (await drain.fails("pods_refused")).result
    assert (short(result.evicted), codes(result.blocked)) == (["a"], {"late": "empty_dir"})


async def test_a_pod_that_returns_elsewhere_under_its_name_is_left_alone(scene):
    await scene.pod("db-0")
    await scene.pod("slow", **SLOW)
    drain = scene.start()
    await drain.seen("gone", "db-0")
    await scene.pod("db-0", nodeName=scene.other_node)
    await scene.delete(f"{scene.pods}/slow")
    await drain
    assert await scene.remaining() == ["db-0"]


async def test_a_pod_that_keeps_coming_back_is_bounded_and_reported(scene):
    await scene.pod("slow", app="other", **SLOW)
    await scene.pod("weed-0")
    drain = scene.start()
    for number in range(4):
        await drain.seen("gone", f"weed-{number}")
        await scene.pod(f"weed-{number + 1}")
    await drain.blocked("weed-4", "keeps_returning")
    await scene.delete(f"{scene.pods}/slow")
    error = await drain.fails("pods_refused")
    assert codes(error.result.blocked) == {"weed-4": "keeps_returning"}


@fake_only
async def test_many_late_pods_of_one_owner_are_not_taken_for_returns(scene, cluster):
    await scene.pod("first", **SLOW)
    drain = scene.start()
    await drain.seen("evicted", "first")
    late = [f"late-{number}" for number in range(6)]
    with cluster.faults.hang(resource="pods/eviction"):
        for name in late:
            await scene.pod(name)
    await drain.seen("gone", *late)


async def test_dry_run_writes_nothing_and_foresees_budgets(scene):
    for name in ("a", "b"):
        await scene.pod(name)
    await scene.pod("free", app="other")
    await scene.pod("agent", **DAEMON)
    await scene.budget(allowed=1)
    result = await scene.start(dry_run=True, delete_when_stuck=True)
    assert result.dry_run
    assert (short(result.evicted), codes(result.blocked)) == (["a", "free"], {"b": "budget"})
    assert codes(result.skipped) == {"agent": "daemon_set"}
    assert await Drainer(scene.api, dry_run=True).cordon(scene.node)
    assert set(scene.api.statistics().requests.by_method) == {"GET"}


async def test_cordon_and_uncordon_say_whether_they_changed_anything(scene):
    drainer = Drainer(scene.api)
    assert [await drainer.cordon(scene.node) for _ in range(2)] == [True, False]
    assert await scene.is_cordoned()
    assert [await drainer.uncordon(scene.node) for _ in range(2)] == [True, False]
    assert not await scene.is_cordoned()
    assert not scene.api.statistics().informers
    with pytest.raises(kcache.ApiError, match="404"):
        await drainer.uncordon("no-such-node")


async def test_an_unknown_node_is_no_success(scene):
    for delete in (False, True):
        await scene.start("no-such-node", delete_when_stuck=delete).fails("node_not_found")


async def test_a_node_deleted_in_mid_drain_names_its_pods(scene):
    await scene.pod("a", **SLOW)
    drain = scene.start()
    await drain.seen("evicted", "a")
    await scene.delete(f"/api/v1/nodes/{scene.node}")
    error = await drain.fails("node_not_found")
    assert codes(error.result.blocked) == {"a": "terminating"}


async def test_uncordoning_stops_the_drain(scene):
    await scene.pod("a")
    await scene.budget()
    drain = scene.start()
    await drain.blocked("a", "budget")
    await Drainer(scene.api).uncordon(scene.node)
    error = await drain.fails("uncordoned")
    assert codes(error.result.blocked) == {"a": "budget"}
    assert drain.events[-1].type == "failed"


async def test_a_terminating_namespace_is_waited_for(scene, cluster):
    if hasattr(cluster, "simulate"):
        cluster.simulate(parts=[])
    await scene.pod("a")
    await scene.delete(f"/api/v1/namespaces/{scene.namespace}")
    await scene.settle()
    drain = scene.start()
    await drain.blocked("a", "namespace_terminating")
    await scene.delete(f"{scene.pods}/a")
    assert (await drain).evicted == ()
    assert scene.evictions == {403: 1}

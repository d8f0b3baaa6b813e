"""Per-pod policy: which pods are evicted, skipped or waited for, and in which order."""

import pytest

from kcache.drain import Drainer, DrainRule
from tests.drain.scene import codes, fake_only, owner, short

SLOW = {"terminationGracePeriodSeconds": 3600}


async def test_a_rule_skips_a_pod_or_waits_for_it(scene):
    await scene.pod("web")
    await scene.pod("agent", app="agent", metadata={"ownerReferences": []})
    await scene.pod("job", app="job", volumes=[{"name": "scratch", "emptyDir": {}}])
    rules = [
        DrainRule("skip", namespace="elsewhere"),
        DrainRule("skip", label_selector="app=agent"),
        DrainRule("wait", label_selector="app in (job, agent)", namespace=scene.namespace),
    ]
    drain = scene.start(rules=rules)
    await drain.seen("gone", "web")
    await drain.blocked("job", "not_finished")
    await scene.set_pod_status("job", phase="Succeeded", ready=False)
    result = await drain
    assert short(result.evicted) == ["web"]
    assert codes(result.skipped) == {"agent": "rule", "job": "finished"}


async def test_each_order_waits_until_the_one_before_has_gone(scene):
    await scene.pod("node-critical", priorityClassName="system-node-critical", **SLOW)
    await scene.pod("cluster-critical", priorityClassName="system-cluster-critical", **SLOW)
    await scene.pod("plain", **SLOW)
    for name, order in (("early", "-1"), ("late", "5")):
        await scene.pod(name, metadata={"annotations": {"order": order}}, **SLOW)

    def by_annotation(pod):
        order = pod["metadata"].get("annotations", {}).get("order")
        return DrainRule(order=int(order)) if order else None

    drain = scene.start(rules=by_annotation)
    expected = ["early", "plain", "late", "cluster-critical", "node-critical"]
    for count, name in enumerate(expected, 1):
        await drain.seen("evicted", name)
        await scene.settle()
        assert drain.pods("evicted") == expected[:count]
        await scene.delete(f"{scene.pods}/{name}")
    assert short((await drain).evicted) == expected


@fake_only
@pytest.mark.parametrize("rule", [lambda pod: pod["nothing"], lambda pod: "skip"])
async def test_a_rule_that_fails_stops_the_drain_before_any_eviction(scene, rule):
    await scene.pod("a")
    error = await scene.start(rules=[rule]).fails("pods_refused")
    assert codes(error.result.blocked) == {"a": "rule_failed"}
    assert await scene.remaining() == ["a"]


@pytest.mark.parametrize(
    "fields",
    [{"action": "drop"}, {"order": "1"}, {"namespace": ""}, {"label_selector": ""}],
)
def test_a_bad_rule_is_named(fields):
    with pytest.raises((TypeError, ValueError), match=next(iter(fields))):
        DrainRule(**fields)


@pytest.mark.parametrize("disable_eviction", [False, True])
async def test_the_grace_period_shortens_that_of_a_terminating_pod(scene, disable_eviction):
    await scene.pod("slow", **SLOW)
    await scene.pod("quick", terminationGracePeriodSeconds=100)
    await scene.budget(allowed=2)
    first = scene.start()
    await first.seen("evicted", "slow", "quick")
    await first.cancel()
    await scene.settle()
    drain = scene.start(grace_period=200, disable_eviction=disable_eviction)
    await drain.seen("deleted" if disable_eviction else "evicted", "slow")
    pods = [each["metadata"] for each in (await scene.get(scene.pods))["items"]]
    graces = {each["name"]: each["deletionGracePeriodSeconds"] for each in pods}
    assert graces == {"slow": 200, "quick": 100}


async def test_disable_eviction_deletes_past_a_budget(scene):
    await scene.pod("a")
    await scene.budget()
    result = await scene.start(disable_eviction=True)
    assert (short(result.deleted), result.evicted, scene.evictions) == (["a"], (), {})


async def test_the_pod_of_a_deleted_daemon_set_is_unmanaged(scene):
    await scene.pod("orphan", metadata={"ownerReferences": [owner("DaemonSet")]})
    error = await scene.start(check_daemon_sets=True).fails("pods_refused")
    assert codes(error.result.blocked) == {"orphan": "unmanaged"}
    result = await scene.start(check_daemon_sets=True, allow_unmanaged=True)
    assert short(result.evicted) == ["orphan"]


async def test_a_dry_run_on_the_server_changes_nothing(scene):
    await scene.pod("a")
    await scene.pod("b", app="db")
    assert short((await scene.start(dry_run="server")).evicted) == ["a", "b"]
    await scene.budget(app="db")
    error = await scene.start(dry_run="server").fails("evictions_refused")
    assert error.result.blocked[f"{scene.namespace}/b"].budgets == (f"{scene.namespace}/web",)
    assert await Drainer(scene.api, dry_run="server").cordon(scene.node)
    assert (await scene.remaining(), await scene.is_cordoned()) == (["a", "b"], False)

"""Nodes that take turns, the wait for whole workloads between them, and the metrics of it all."""

import asyncio

import prometheus_client
import pytest

from kcache.drain import Drainer, DrainError
from kcache.drain.nodes import WORKLOADS_ANNOTATION
from kcache.metrics import Collector
from tests.drain.scene import codes, fake_only, owner, short
from tests.support import until


def outcomes(results):
    return [each.code if isinstance(each, DrainError) else "drained" for each in results.values()]


def owned_by(kind, api_version):
    return {"metadata": {"ownerReferences": [owner(kind) | {"apiVersion": api_version}]}}


async def test_the_next_node_is_cordoned_once_the_workloads_are_whole(scene):
    await scene.replica_set(replicas=2)
    await scene.replica_set("other", replicas=1)
    for name in "ab":
        await scene.pod(name, nodeName=scene.other_node)
    await scene.pod("broken", app="other", nodeName=scene.other_node, ready=False)
    drainer = Drainer(scene.api)
    task = asyncio.create_task(drainer.drain_many([scene.other_node, scene.node]))

    async def waits_because(text):
        def is_reported():
            reasons = drainer.statistics().blocked.get(scene.other_node, {})
            return short(reasons) == ["a", "b"] and all(text in str(r) for r in reasons.values())

        await until(is_reported)
        assert not await scene.is_cordoned()

    await waits_because("0 of 2 pods ready: no new pod has been made")
    await scene.pod("c", nodeName="spare", ready=False)
    await waits_because("c is not ready")
    await scene.set_pod_status("c")
    await waits_because("1 of 2 pods ready")
    await scene.pod("a", nodeName="spare")  # As a StatefulSet's returns, under its old name.
    assert [result.warnings for result in (await task).values()] == [(), ()]
    assert await scene.is_cordoned()
    assert WORKLOADS_ANNOTATION not in await scene.annotations(scene.other_node)


async def test_a_replacement_that_never_comes_fails_this_run_and_the_next(scene):
    await scene.replica_set(replicas=1)
    await scene.pod("a", nodeName=scene.other_node)
    for _ in range(2):
        drainer = Drainer(scene.api, replacement_timeout=0.05)
        results = await drainer.drain_many([scene.other_node, scene.node])
        assert outcomes(results) == ["workload_short", "not_started"]
        assert f"the ReplicaSet {scene.namespace}/web is short" in str(results[scene.other_node])
    assert not await scene.is_cordoned()
    await drainer.uncordon(scene.other_node)
    assert WORKLOADS_ANNOTATION not in await scene.annotations(scene.other_node)


@fake_only
async def test_a_node_whose_workload_is_short_already_is_left_alone(scene):
    await scene.replica_set(replicas=2)
    await scene.pod("a")
    error = await scene.start(replacement_timeout=0.05).fails("workload_short")
    assert codes(error.result.blocked) == {"a": "replacement_not_ready"}
    assert (await scene.remaining(), await scene.is_cordoned()) == (["a"], False)
    results = await Drainer(scene.api, replacement_timeout=0).drain_many([scene.node])
    assert outcomes(results) == ["drained"]


@fake_only
async def test_nodes_that_all_go_at_once_wait_for_their_workloads_too(scene):
    await scene.replica_set(replicas=2)
    await scene.pod("a")
    await scene.pod("b", nodeName=scene.other_node)
    drainer = Drainer(scene.api)
    task = asyncio.create_task(drainer.drain_many([scene.node, scene.other_node], max_concurrent=2))
    await until(lambda: scene.evictions == {201: 2})
    await scene.pod("c", nodeName="spare")
    await until(lambda: drainer.statistics().results == {"drained": 1})
    assert not task.done()
    await scene.pod("d", nodeName="spare")
    assert outcomes(await task) == ["drained", "drained"]


@fake_only
async def test_a_pod_that_was_not_ready_on_another_node_excuses_no_missing_one(scene):
    await scene.replica_set(replicas=3)
    await scene.pod("a")
    await scene.pod("b", nodeName=scene.other_node)
    await scene.pod("starting", nodeName=scene.other_node, ready=False)
    await scene.budget(healthy=4)
    await scene.start(scene.other_node, replacement_timeout=600).blocked("b", "budget")
    await scene.start(replacement_timeout=0.05).fails("workload_short")
    assert not await scene.is_cordoned()


@fake_only
@pytest.mark.parametrize("change", ["scaled down", "deleted"])
async def test_a_workload_that_no_longer_wants_the_pod_ends_the_wait(scene, change):
    await scene.replica_set(replicas=1)
    await scene.pod("a")
    drain = scene.start(replacement_timeout=600)
    await drain.blocked("a", "replacement_not_ready")
    if change == "deleted":
        await scene.delete(f"{scene.replica_sets}/web")
    else:
        await scene.patch(f"{scene.replica_sets}/web", {"spec": {"replicas": 0}})
    assert short((await drain).evicted) == ["a"]


@pytest.mark.parametrize(
    "pod",
    [
        owned_by("Job", "batch/v1"),
        owned_by("DaemonSet", "apps.kruise.io/v1alpha1"),
        owned_by("ConfigMap", "v1"),
        owned_by("Unheard", "example.com/v1"),
        owned_by("StatefulSet", "apps/v1"),  # There is none.
        {"metadata": {"ownerReferences": []}},
        {"restartPolicy": "OnFailure"},
        {"ready": False},
        {"phase": "Succeeded", "ready": False},
    ],
)
async def test_a_pod_with_no_replacement_to_wait_for_stalls_no_roll(scene, pod):
    await scene.replica_set(replicas=1)
    await scene.pod("a", **pod)
    await (drain := scene.start(replacement_timeout=600, allow_unmanaged=True))
    assert (drain.pods("gone"), drain.pods("blocked")) == (["a"], [])


@fake_only
@pytest.mark.parametrize(
    ("spec", "new_pod", "outcome"),
    [
        ({}, False, "drained"),
        ({}, True, "workload_short"),
        ({"replicas": 1}, False, "workload_short"),
    ],
)
async def test_a_custom_owner_is_waited_for_if_it_promises_or_makes_a_pod(
    scene, cluster, spec, new_pod, outcome
):
    version = {"name": "v1", "served": True, "storage": True}
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    definition = {
        "group": "example.com",
        "scope": "Namespaced",
        "names": {"kind": "Broker", "plural": "brokers"},
        "versions": [version | {"schema": {"openAPIV3Schema": schema}}],
    }
    await scene.create(
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
        {"metadata": {"name": "brokers.example.com"}, "spec": definition},
    )
    broker = {"apiVersion": "example.com/v1", "kind": "Broker", "spec": spec}
    cluster.objects.create(broker | {"metadata": {"name": "web", "namespace": scene.namespace}})
    await scene.pod("a", terminationGracePeriodSeconds=30, **owned_by("Broker", "example.com/v1"))
    task = asyncio.create_task(
        Drainer(scene.api, replacement_timeout=0.05).drain_many([scene.node])
    )
    await until(lambda: scene.evictions)
    if new_pod:
        await scene.pod("b", nodeName="spare", ready=False, **owned_by("Broker", "example.com/v1"))
    await scene.delete(f"{scene.pods}/a")
    assert outcomes(await task) == [outcome]


@fake_only
async def test_a_pod_that_lands_late_is_noted_before_it_is_evicted(scene, cluster):
    await scene.replica_set("late", replicas=1)
    await scene.pod("slow", terminationGracePeriodSeconds=30)
    drain = scene.start(replacement_timeout=600)
    await drain.seen("evicted", "slow")
    late = {"name": "late", "namespace": scene.namespace, "ownerReferences": [owner(name="late")]}
    ready = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    spec = {"nodeName": scene.node, "containers": [{"name": "main", "image": "main"}]}
    cluster.objects.seed(
        {"apiVersion": "v1", "kind": "Pod", "metadata": late, "spec": spec, "status": ready}
    )
    await drain.seen("evicted", "late")
    assert '"name":"late"' in (await scene.annotations())[WORKLOADS_ANNOTATION]


@fake_only
async def test_a_replacement_that_comes_back_to_the_empty_node_is_moved_too(scene):
    await scene.replica_set(replicas=1)
    await scene.pod("a")
    drain = scene.start(replacement_timeout=600)
    await drain.blocked("a", "replacement_not_ready")
    await scene.pod("b")
    await drain.blocked("b", "replacement_not_ready")
    await scene.pod("c", nodeName="spare")
    assert short((await drain).evicted) == ["a", "b"]


@fake_only
async def test_a_malformed_annotation_is_named(scene):
    body = {"metadata": {"annotations": {WORKLOADS_ANNOTATION: "[1]"}}}
    await scene.patch(f"/api/v1/nodes/{scene.node}", body | {"spec": {"unschedulable": True}})
    error = await scene.start(replacement_timeout=600).fails("workload_short")
    assert f"{WORKLOADS_ANNOTATION} is malformed" in str(error)


@fake_only
async def test_a_short_timeout_also_shortens_the_default_wait_for_workloads(scene):
    await scene.replica_set(replicas=2)
    await scene.pod("a")
    (error,) = (await Drainer(scene.api, timeout=0.05).drain_many([scene.node])).values()
    assert "after 0.05 s the ReplicaSet" in str(error)


@fake_only
async def test_a_drain_that_has_failed_waits_for_no_replacement(scene):
    await scene.replica_set("other", replicas=1)
    await scene.pod("free", app="other")
    await scene.pod("a")
    await scene.budget()
    await scene.start(timeout=0.2, replacement_timeout=600).fails("timeout")


@fake_only
@pytest.mark.parametrize(
    ("limit", "second"),
    [({}, "not_started"), ({"max_failed": 1}, "drained"), ({"max_failed": None}, "drained")],
)
async def test_a_node_that_fails_stops_the_rest_by_default(scene, limit, second):
    await scene.pod("a", nodeName=scene.other_node)
    await scene.budget()
    nodes = [scene.other_node, scene.node]
    results = await Drainer(scene.api, timeout=0.05).drain_many(nodes, **limit)
    assert outcomes(results) == ["timeout", second]
    assert await scene.is_cordoned() == (second == "drained")


@fake_only
async def test_a_node_that_waits_for_its_turn_does_not_begin_after_a_failure(scene):
    await scene.replica_set(replicas=2)
    await scene.pod("a")
    await scene.pod("bare", nodeName=scene.other_node, metadata={"ownerReferences": []})
    results = await Drainer(scene.api).drain_many([scene.node, scene.other_node], max_concurrent=2)
    assert outcomes(results) == ["not_started", "pods_refused"]
    assert not await scene.is_cordoned()


@fake_only
async def test_metrics(scene):
    await scene.pod("a")
    await scene.pod("b", app="db")
    await scene.budget(app="db")
    drainer, registry = Drainer(scene.api), prometheus_client.CollectorRegistry()
    registry.register(Collector(drainer))
    value = registry.get_sample_value

    task = asyncio.create_task(drainer.drain(scene.node))
    await until(lambda: codes(drainer.statistics().blocked.get(scene.node, {})) == {"b": "budget"})
    assert value("kcache_drains_running") == 1
    assert value("kcache_drain_blocked_pods", {"reason": "budget"}) == 1
    await scene.set_budget(allowed=1)
    await task
    with pytest.raises(DrainError):
        await drainer.drain("misspelt")

    assert value("kcache_drains_running") == 0
    assert value("kcache_drain_blocked_pods", {"reason": "budget"}) is None
    assert value("kcache_drain_evictions_total", {"outcome": "accepted"}) == 2
    assert value("kcache_drains_total", {"result": "drained"}) == 1
    assert value("kcache_drains_total", {"result": "node_not_found"}) == 1
    assert value("kcache_drain_duration_seconds_count") == 2

"""Users with fewer rights than the documented role, down to those that kubectl drains with."""

import asyncio
import contextlib

import pytest
from kubernetes_asyncio import client

import kcache
from kcache.drain import Drainer
from kcache.drain.nodes import WORKLOADS_ANNOTATION
from tests.drain.scene import codes, fake_only, owner, short
from tests.support import until

RBAC = "/apis/rbac.authorization.k8s.io/v1"
KUBECTL = {"nodes": "get patch", "pods": "get list", "pods/eviction": "create"}
WATCHED = {
    "nodes": "get patch list watch",
    "pods": "list watch",
    "poddisruptionbudgets": "list watch",
    "persistentvolumeclaims": "list watch",
    "persistentvolumes": "list watch",
    "volumeattachments": "list watch",
    "pods/eviction": "create",
}


@pytest.fixture(autouse=True)
def _poll_sooner(monkeypatch):
    for name in ("pod_source._POLL_LEAVING", "pod_source._POLL_BLOCKED", "node_monitor._POLL"):
        monkeypatch.setattr(f"kcache.drain.{name}", 0.05)
    monkeypatch.setattr("kcache.drain.evictor._BLIND_RETRY", 0.05)


@contextlib.asynccontextmanager
async def user_with(scene, cluster, rights):
    """The client of a new user, who has these verbs on these resources."""
    rules = [
        {"apiGroups": ["*"], "resources": [resource], "verbs": verbs.split()}
        for resource, verbs in rights.items()
    ]
    name, group = scene.namespace, {"apiGroup": "rbac.authorization.k8s.io"}
    binding = {
        "roleRef": {"kind": "ClusterRole", "name": name, **group},
        "subjects": [{"kind": "User", "name": name, **group}],
    }
    await scene.create(f"{RBAC}/clusterroles", {"metadata": {"name": name}, "rules": rules})
    await scene.create(f"{RBAC}/clusterrolebindings", {"metadata": {"name": name}, **binding})
    configuration = cluster.configuration_for("admin")
    async with kcache.ApiClient(configuration, "Impersonate-User", name) as api:
        asked = {"verb": "create", "resource": "pods", "subresource": "eviction"}
        ask = client.AuthorizationV1Api(api).create_self_subject_access_review

        async def is_granted():
            return (await ask({"spec": {"resourceAttributes": asked}})).status.allowed

        await until(is_granted)
        yield api


async def test_kubectls_role_is_enough_and_the_advice_comes_once(scene, cluster, monkeypatch):
    monkeypatch.setattr("kcache.drain.failures._FORBIDDEN_FOR", 600)  # No refusal is sat out.
    await scene.pod("free", app="other", terminationGracePeriodSeconds=30)
    await scene.pod("guarded")
    await scene.pod("agent", metadata={"ownerReferences": [owner("DaemonSet")]})
    await scene.pod("next", app="other", nodeName=scene.other_node)
    await scene.budget()
    async with user_with(scene, cluster, KUBECTL) as api:
        drainer = Drainer(api, check_daemon_sets=True)
        drain = asyncio.create_task(drainer.drain(scene.node))
        await until(lambda: scene.evictions.get(429, 0) >= 2 and scene.evictions.get(201))
        await scene.set_budget(allowed=1)
        await scene.delete(f"{scene.pods}/free")
        first, second = await drain, await drainer.drain(scene.other_node)
    assert sorted(short(first.evicted)) == ["free", "guarded"]
    assert (codes(first.skipped), short(second.evicted)) == ({"agent": "daemon_set"}, ["next"])
    ((advice,), later) = first.warnings, second.warnings
    lighter, _, safer = advice.partition("safer")
    assert all(name in lighter for name in ("pods", "nodes", "poddisruptionbudgets"))
    assert all(name in safer for name in ("volumeattachments", "get daemonsets"))
    assert later == ()


@pytest.mark.parametrize("verbs", ["", "list"])
@pytest.mark.parametrize("resource", [name for name in WATCHED if name != "pods/eviction"])
async def test_any_one_watch_can_be_missing(scene, cluster, resource, verbs):
    needed = KUBECTL.get(resource, "get")
    await scene.pod("a")
    await scene.budget()
    async with user_with(scene, cluster, WATCHED | {resource: f"{needed} {verbs}"}) as api:
        drain = scene.start(api=api)
        await drain.blocked("a", "budget")
        await drain.until(lambda: any(resource in e.message for e in drain.events))
        await scene.set_budget(allowed=1)
        assert short((await drain).evicted) == ["a"]


async def test_listing_nodes_will_do_in_place_of_getting_them(scene, cluster):
    await scene.pod("a")
    async with user_with(scene, cluster, KUBECTL | {"nodes": "list patch"}) as api:
        assert short((await scene.start(api=api)).evicted) == ["a"]
        await scene.start("misspelt", api=api).fails("node_not_found")


async def test_an_uncordon_stops_a_drain_that_cannot_watch(scene, cluster):
    await scene.pod("a")
    await scene.budget()
    async with user_with(scene, cluster, KUBECTL) as api:
        drain = scene.start(api=api)
        await drain.blocked("a", "budget")
        await Drainer(scene.api).uncordon(scene.node)
        await drain.fails("uncordoned")


async def test_without_the_right_to_list_pods_nothing_is_cordoned(scene, cluster):
    async with user_with(scene, cluster, KUBECTL | {"pods": "get"}) as api:
        error = await scene.start(api=api).fails("forbidden")
    assert ('cannot list resource "pods"' in str(error), await scene.is_cordoned()) == (True, False)


async def test_a_roll_that_cannot_read_workloads_counts_their_pods(scene, cluster):
    await scene.pod("a")
    await scene.pod("b", nodeName=scene.other_node)
    async with user_with(scene, cluster, KUBECTL) as api:
        for _ in range(2):
            error = await scene.start(api=api, replacement_timeout=0.05).fails("workload_short")
            assert "1 of 2 pods ready" in str(error)
        assert any("get replicasets.apps" in each for each in error.result.warnings)
        await scene.pod("c", nodeName=scene.other_node)
        await scene.start(api=api, replacement_timeout=60)
    assert WORKLOADS_ANNOTATION not in await scene.annotations()


@fake_only
async def test_watches_that_are_withdrawn_in_mid_drain_are_done_without(scene, cluster):
    await scene.pod("a", terminationGracePeriodSeconds=30)
    await scene.budget()
    drain = scene.start()
    await drain.blocked("a", "budget")
    cluster.faults.deny(verb="watch")
    cluster.faults.cut_watches()
    await scene.set_budget(allowed=1)
    await drain.seen("evicted", "a")
    await scene.delete(f"{scene.pods}/a")
    assert short((await drain).evicted) == ["a"]


@fake_only
async def test_a_list_from_a_lagging_cache_does_not_make_a_pod_vanish(scene, cluster):
    await scene.pod("a", terminationGracePeriodSeconds=30)
    old = {"kind": "PodList", "metadata": {"resourceVersion": "1"}, "items": []}
    async with user_with(scene, cluster, KUBECTL) as api:
        drain = scene.start(api=api)
        await drain.seen("evicted", "a")
        stale = cluster.faults.respond(
            200, body=old, times=None, where=lambda each: each.query.get("resourceVersion") == "0"
        )
        await drain.until(lambda: stale.hits >= 3)
        assert drain.pods("gone") == []
        await drain.cancel()

"""Whole drains at once on the simulated cluster, with watches that lag by different amounts."""

import asyncio
import random

import pytest

from kcache.drain import Drainer

OLD, NEW = [f"old-{number}" for number in range(3)], ["new-0", "new-1"]


def add_nodes(server, names):
    for name in names:
        server.objects.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}})


def add_app(server, app, kind, replicas, unavailable, *, has_disk=False):
    metadata, labels = {"name": app, "namespace": "default"}, {"app": app}
    containers, selector = [{"name": "main", "image": "main"}], {"matchLabels": labels}
    template = {"metadata": {"labels": labels}, "spec": {"containers": containers}}
    spec = {"replicas": replicas, "selector": selector, "template": template}
    if kind == "Job":
        spec = {
            "template": template | {"spec": {"containers": containers, "restartPolicy": "Never"}}
        }
    if has_disk:
        size = {"requests": {"storage": "1Gi"}}
        claim = {"storageClassName": "disk", "accessModes": ["ReadWriteOnce"], "resources": size}
        spec["volumeClaimTemplates"] = [{"metadata": {"name": "data"}, "spec": claim}]
    version = "batch/v1" if kind == "Job" else "apps/v1"
    server.objects.create({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec})
    if unavailable is not None:
        head = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata}
        server.objects.create(
            head | {"spec": {"maxUnavailable": unavailable, "selector": selector}}
        )


@pytest.mark.parametrize("seed", range(3))
async def test_no_eviction_is_refused_and_volumes_move_in_turn(fake_apiserver, kcache_client, seed):
    server, rng = fake_apiserver, random.Random(seed)
    server.simulate()
    add_nodes(server, OLD)
    disk = {"metadata": {"name": "disk"}, "provisioner": "disk.example.com"}
    server.objects.create({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", **disk})
    for number, kind in enumerate(["StatefulSet", "StatefulSet", "ReplicaSet", "ReplicaSet"]):
        add_app(
            server,
            f"app{number}",
            kind,
            rng.randint(3, 7),
            rng.randint(1, 3),
            has_disk=kind == "StatefulSet",
        )
    count = len(server.objects.list("pods", "default"))
    add_nodes(server, NEW)
    steps = ("start", "stop", "detach", "attach")
    server.simulate(delays={step: rng.uniform(0.001, 0.02) for step in steps})
    for resource in ("pods", "pdb", "nodes", "volumeattachments"):
        server.faults.delay_watches(rng.uniform(0, 0.03), resource=resource)
    events = []
    drainer = Drainer(kcache_client, on_event=events.append)
    for node in OLD:  # Or pods would move from one to the next.
        await drainer.cordon(node)

    results = await asyncio.gather(*map(drainer.drain, OLD))

    assert not any(result.warnings for result in results)
    assert [each.status for each in server.requests.matching(resource="pods/eviction")] == [
        201
    ] * count
    assert not {pod["spec"].get("nodeName") for pod in server.objects.list("pods")} & set(OLD)
    turn = ["evicted", "detached", "reattached"]
    for node in OLD:
        ours = [e for e in events if e.node == node and e.type in turn]
        moves = [e.type for e in ours if e.pod.startswith(("default/app0", "default/app1"))]
        assert moves
        assert moves == turn * (len(moves) // 3)

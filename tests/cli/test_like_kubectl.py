"""`kubectl` and `kcache` get the same flags and equal nodes, and must leave them equal."""

import asyncio
import uuid

import pytest
from kubernetes_asyncio import client

from tests.cli.support import KCACHE, run
from tests.drain.scene import Scene, owner

UNMANAGED = {"metadata": {"ownerReferences": []}}
EMPTY_DIR = {"volumes": [{"name": "scratch", "emptyDir": {}}]}


async def plain(scene):
    await scene.pod("web")
    await scene.pod("neighbour", nodeName=scene.other_node)


async def daemon(scene):
    labels = {"app": "logs"}
    containers = [{"name": "main", "image": "main"}]
    template = {"metadata": {"labels": labels}, "spec": {"containers": containers}}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    path = f"/apis/apps/v1/namespaces/{scene.namespace}/daemonsets"
    made = await scene.create(path, {"metadata": {"name": "logs"}, "spec": spec})
    owners = [owner("DaemonSet", "logs", made["metadata"]["uid"])]
    await scene.pod("logs", app="logs", metadata={"ownerReferences": owners}, **EMPTY_DIR)


async def orphan(scene):
    await scene.pod("orphan", metadata={"ownerReferences": [owner("DaemonSet", "deleted")]})


async def foreign(scene):
    kruise = owner("DaemonSet", "agent") | {"apiVersion": "apps.kruise.io/v1alpha1"}
    await scene.pod("agent", metadata={"ownerReferences": [kruise]})


async def bare(scene):
    await scene.pod("bare", app="bare", **UNMANAGED)


async def scratch(scene):
    await scene.pod("scratch", **EMPTY_DIR)


async def finished(scene):
    await scene.pod("done", phase="Succeeded", ready=False, **UNMANAGED, **EMPTY_DIR)


async def mirror(scene):
    metadata = {"annotations": {"kubernetes.io/config.mirror": "x"}, "ownerReferences": []}
    await scene.pod("static", metadata=metadata)


async def guarded(scene):
    await scene.pod("db", app="db")
    await scene.budget(app="db")


async def slow(scene):
    await scene.pod("slow", terminationGracePeriodSeconds=3600)


async def stuck(scene):
    await scene.pod("stuck", metadata={"finalizers": ["example.com/hold"]})
    await scene.delete(f"{scene.pods}/stuck")
    await asyncio.sleep(2)  # Both commands count whole seconds from its deletion.


async def cordoned(scene):
    await scene.patch(f"/api/v1/nodes/{scene.node}", {"spec": {"unschedulable": True}})


EVERYTHING = [daemon, bare, scratch, finished, mirror]
PERMISSIONS = "--ignore-daemonsets --delete-emptydir-data --force"
CASES = [
    ("drain {a}", [finished, mirror], True),
    ("drain node/{a} {b}", [cordoned], True),
    ("drain {a}", [daemon], False),
    ("drain {a} --ignore-daemonsets", [daemon], True),
    ("drain {a} --ignore-daemonsets=false --force", [daemon], False),
    ("drain {a} --ignore-daemonsets", [orphan], False),
    ("drain {a} --force", [orphan], True),
    ("drain {a}", [foreign], True),
    ("drain {a} --ignore-daemonsets", [foreign], True),
    ("drain {a} --disable-eviction --dry-run=client", [], True),
    ("drain {a}", [bare], False),
    ("drain {a} --force", [scratch], False),
    (f"drain {{a}} {PERMISSIONS} --timeout=1m30s --chunk-size=2", EVERYTHING, True),
    ("drain {a} --pod-selector=app=web", [bare, daemon], True),
    ("drain {a} --timeout=3s", [guarded], False),
    ("drain {a} --disable-eviction", [guarded], True),
    ("drain {a} --timeout=3s --grace-period=77", [slow], False),
    ("drain {a} --grace-period=0", [slow], True),
    ("drain {a} --timeout=3s", [stuck], False),
    ("drain {a} --skip-wait-for-delete-timeout=1", [stuck], True),
    (f"drain {{a}} {PERMISSIONS} --dry-run=client", [*EVERYTHING, guarded], True),
    ("drain {a} --dry-run=client", [bare], False),
    (f"drain {{a}} {PERMISSIONS} --dry-run=server", EVERYTHING, True),
    ("drain {a} --dry-run=server --timeout=3s", [guarded], False),
    ("drain -l pool={pool}", [], True),
    ("drain -l pool={pool}", [bare], False),
    ("drain -l pool={pool} --timeout=3s", [guarded], False),
    ("drain -l pool=none", [], True),
    ("drain {a} misspelt", [], False),
    ("drain {a} -l pool={pool}", [], False),
    ("drain {a} --timeout=90", [], False),
    ("drain {a} --as=alice", [], False),
    ("--as=alice --as-group=system:masters drain {a}", [], True),
    ("drain {a} --context=bob", [], False),
    ("cordon -l pool={pool}", [cordoned], True),
    ("cordon {a} --dry-run=server", [], True),
    ("uncordon {a} {b}", [cordoned], True),
]


async def outcome(plane, admin, program, line, parts):
    name = f"test-{uuid.uuid4().hex[:10]}"
    await client.CoreV1Api(admin).create_namespace({"metadata": {"name": name}})
    async with Scene(None, admin, name) as scene:
        nodes = [f"/api/v1/nodes/{node}" for node in (scene.node, scene.other_node)]
        for node in nodes:
            await scene.patch(node, {"metadata": {"labels": {"pool": name}}})
        for part in (plain, *parts):
            await part(scene)
        words = line.format(a=scene.node, b=scene.other_node, pool=name).split()
        code, out, error = await run(*program, f"--kubeconfig={plane.kubeconfig}", *words)
        assert "Traceback" not in error
        pods = [each["metadata"] for each in (await scene.get(scene.pods))["items"]]
        lines = out.replace(name, "").splitlines()
        return {
            "succeeded": code == 0,
            "pods": {each["name"]: each.get("deletionGracePeriodSeconds") for each in pods},
            "cordons": [(await scene.get(node))["spec"].get("unschedulable") for node in nodes],
            # Outside a dry run, kubectl also prints "evicting" for each attempt that is refused.
            "lines": sorted(
                {e for e in lines if not e.startswith("evicting") or e.endswith("dry run)")}
            ),
        }


@pytest.mark.parametrize(
    ("line", "parts", "succeeds"),
    CASES,
    ids=[f"{line} with {'+'.join(part.__name__ for part in parts)}" for line, parts, _ in CASES],
)
async def test_the_same_outcome(control_plane, line, parts, succeeds):
    async with client.ApiClient(control_plane.configuration) as admin:
        theirs, ours = await asyncio.gather(
            outcome(control_plane, admin, [control_plane.kubectl], line, parts),
            outcome(control_plane, admin, KCACHE, line, parts),
        )
    assert ours == theirs
    assert ours["succeeded"] == succeeds

"""Random pools are rolled on the simulated cluster, and the command is killed at random."""

import asyncio
import contextlib
import random
from collections import Counter

import pytest

import kcache
from kcache.cli.arguments import parse
from kcache.cli.commands import run
from kcache.cli.output import Output
from kcache.drain.nodes import WORKLOADS_ANNOTATION
from tests.cli.support import KCACHE, started
from tests.drain.test_rolling import add_app, add_nodes
from tests.support import until

KUBECTLS_ROLE = [
    {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get", "list", "patch"]},
    {"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list"]},
    {"apiGroups": [""], "resources": ["pods/eviction"], "verbs": ["create"]},
]


def is_ready(pod):
    return pod["status"].get("phase") == "Running" and "deletionTimestamp" not in pod["metadata"]


class Referee:
    """Sees every change to a pod, in order, and notes the worst that happens to each app.

    An app may lack as many pods as it held on the `at_a_time` nodes from which it lost most.
    """

    def __init__(self, replicas):
        self.replicas = replicas
        self.ready = {}
        self.lost = {app: Counter() for app in replicas}
        self.worst = Counter()

    def put(self, pod):
        if not is_ready(pod):
            return self.remove(pod)
        self.ready[pod["metadata"]["uid"]] = pod["metadata"]["labels"]["app"]

    def remove(self, pod):
        if (app := self.ready.pop(pod["metadata"]["uid"], None)) in self.replicas:
            self.lost[app][pod["spec"]["nodeName"]] += 1
            self.worst[app] = max(self.worst[app], self.missing(app))

    def missing(self, app):
        return self.replicas[app] - list(self.ready.values()).count(app)

    def check(self, at_a_time):
        for app, worst in self.worst.items():
            held = sum(count for _, count in self.lost[app].most_common(at_a_time))
            assert worst <= held, f"{app} lacked {worst} pods, having lost {self.lost[app]}"


class Pool:
    """A random cluster, and the command line that rolls its old nodes."""

    def __init__(self, server, rng):
        self.server = server
        self.nodes = [f"old-{number}" for number in range(rng.randint(3, 6))]
        self.at_a_time = rng.choice([1, 1, 2, 3])
        self.has_room = rng.random() < 0.6
        self.replicas = {f"app{n}": rng.choice([1, 3, 5, 8]) for n in range(rng.randint(1, 3))}
        server.simulate()
        add_nodes(server, self.nodes)
        has_budgets = rng.random() < 0.5
        for app, replicas in self.replicas.items():
            unavailable = rng.choice([None, 1, 2]) if has_budgets else None
            add_app(server, app, rng.choice(["Deployment", "StatefulSet"]), replicas, unavailable)
        add_app(server, "batch", "Job", None, None)
        add_nodes(server, ["new"] if self.has_room else [])
        if rng.random() < 0.5:  # Otherwise pods may move from one old node to the next.
            for node in self.nodes:
                server.objects.patch("nodes", node, body={"spec": {"unschedulable": True}})
        server.simulate(delays={step: rng.uniform(0, 0.15) for step in ("start", "stop")})
        # With room, no wait ends but by success. Without, some wait can end only by its timeout.
        patience = "60s" if self.has_room else "500ms"
        self.words = ["drain", *self.nodes, f"--max-concurrent={self.at_a_time}"]
        self.words += [f"--replacement-timeout={patience}", f"--timeout={patience}"]
        self.words += [f"--kubeconfig={server.kubeconfig}", f"--context={self._user(rng)}"]

    def _user(self, rng):
        if rng.random() < 0.7:
            return "admin"
        head = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": "drain"}}
        binding = {
            "roleRef": {"kind": "ClusterRole", "name": "drain"},
            "subjects": [{"kind": "User", "name": "alice"}],
        }
        self.server.objects.create(head | {"kind": "ClusterRole", "rules": KUBECTLS_ROLE})
        self.server.objects.create(head | {"kind": "ClusterRoleBinding", **binding})
        return "alice"

    def in_progress(self):
        nodes = (node["metadata"] for node in self.server.objects.list("nodes"))
        return [
            node["name"] for node in nodes if WORKLOADS_ANNOTATION in node.get("annotations", ())
        ]

    def check_finished(self):
        pods = self.server.objects.list("pods")
        assert not {pod["spec"].get("nodeName") for pod in pods} & set(self.nodes)
        ready = Counter(pod["metadata"]["labels"]["app"] for pod in pods if is_ready(pod))
        assert {app: ready[app] for app in self.replicas} == self.replicas
        assert self.in_progress() == []


async def in_this_process(words):
    """A cancelled drain sends nothing more, so to the cluster it looks like one that is killed."""
    await run(parse(words), output := Output())
    return output.finish() is None


async def in_a_process(words):
    async with started(*KCACHE, *words) as process:  # Leaving the block sends SIGKILL.
        await process.communicate()
    return process.returncode == 0


@pytest.mark.parametrize(
    ("seed", "command"),
    [
        *((seed, in_this_process) for seed in range(12)),
        *(pytest.param(seed, in_this_process, marks=pytest.mark.slow) for seed in range(12, 60)),
        *(pytest.param(seed, in_a_process, marks=pytest.mark.slow) for seed in range(60, 66)),
    ],
)
async def test_a_roll_is_safe_however_often_it_is_killed(
    fake_apiserver, monkeypatch, seed, command
):
    for name in ("pod_source._POLL_LEAVING", "pod_source._POLL_BLOCKED", "evictor._BLIND_RETRY"):
        monkeypatch.setattr(f"kcache.drain.{name}", 0.05)
    server, rng = fake_apiserver, random.Random(seed)
    pool = Pool(server, rng)
    referee = Referee(pool.replicas)

    def changes():
        return len(server.requests.matching(method="PATCH")) + len(
            server.requests.matching(resource="pods/eviction")
        )

    async with kcache.ApiClient(server.configuration) as api:
        await (
            api.informer("pods", raw=True)
            .add_handler(on_add=referee.put, on_update=referee.put, on_delete=referee.remove)
            .wait_idle()
        )
        for kill_after in [*(rng.randint(1, 8) for _ in range(rng.randint(1, 4))), None, None]:
            task, before = asyncio.create_task(command(pool.words)), changes()
            if kill_after is not None:
                await until(lambda: task.done() or changes() >= before + kill_after)  # noqa: B023
                task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                if succeeded := await task:
                    pool.check_finished()
            assert len(pool.in_progress()) <= pool.at_a_time
        await api.wait_caught_up()

    referee.check(pool.at_a_time)
    assert succeeded == pool.has_room

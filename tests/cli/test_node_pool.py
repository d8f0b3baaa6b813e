"""A pool is drained on a real control plane, whose apiserver is killed halfway."""

import asyncio
import contextlib
from collections import Counter

import aiohttp
import pytest
from kubernetes_asyncio import client

from kcache.testing import ControlPlane
from tests.cli.support import KCACHE, started
from tests.population import send
from tests.support import MERGE, until

OLD, NEW = [f"old-{number}" for number in range(10)], ["new-0", "new-1", "new-2"]
PODS = "/api/v1/namespaces/default/pods"
REPLICAS = 10
BUDGETS = {
    "web": {"maxUnavailable": 1},
    "db": {"minAvailable": 9},
    "api": {"maxUnavailable": "20%"},
}
# The mailer has no budget, and a pod on each node. Only the wait for replacements protects it.
LEAST_READY = {"web": 9, "db": 9, "api": 8, "mailer": 8}


class Nodes:
    """Plays the scheduler and the kubelets, and notes the worst that it sees.

    Nothing else makes a pod ready, so no app has fewer ready pods than just before this does.
    """

    def __init__(self, api):
        self.api = api
        self.ready = Counter()
        self.least_ready = {}
        self.most_draining = 0
        self.occupied = set()
        self._rounds = Counter()

    async def run(self):
        while True:
            with contextlib.suppress(aiohttp.ClientError, OSError, client.ApiException):
                await self._step()
            await asyncio.sleep(0.1)

    async def _step(self):
        nodes = (await send(self.api, "GET", "/api/v1/nodes"))["items"]
        pods = (await send(self.api, "GET", PODS))["items"]
        cordoned = {n["metadata"]["name"] for n in nodes if n["spec"].get("unschedulable")}
        load = Counter((app(pod), pod["spec"].get("nodeName")) for pod in pods)
        self.occupied = {node for _, node in load}
        self.most_draining = max(self.most_draining, len(cordoned & self.occupied))
        self.ready = Counter(app(pod) for pod in pods if is_ready(pod))
        for name in self.least_ready:
            self.least_ready[name] = min(self.least_ready[name], self.ready[name])
        for pod in pods:
            name = pod["metadata"]["name"]
            if "deletionTimestamp" in pod["metadata"]:
                await send(self.api, "DELETE", f"{PODS}/{name}", {"gracePeriodSeconds": 0})
            elif "nodeName" not in pod["spec"]:
                node = min(NEW if cordoned else OLD, key=lambda each: load[app(pod), each])
                load[app(pod), node] += 1
                binding = {"metadata": {"name": name}, "target": {"name": node}}
                await send(self.api, "POST", f"{PODS}/{name}/binding", binding)
            elif not is_ready(pod):
                self._rounds[name] += 1
                # Slowest of all, so that the others' budgets do not happen to protect it.
                if self._rounds[name] > (10 if app(pod) == "mailer" else 2):
                    ready = [{"type": "Ready", "status": "True"}]
                    body = {"status": {"phase": "Running", "conditions": ready}}
                    await send(self.api, "PATCH", f"{PODS}/{name}/status", body, MERGE)


def app(pod):
    return pod["metadata"]["labels"]["app"]


def is_ready(pod):
    return pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]


async def fill(api):
    for name in OLD + NEW:
        metadata = {"name": name, "labels": {"pool": name.partition("-")[0]}}
        await send(api, "POST", "/api/v1/nodes", {"metadata": metadata})
    for name in LEAST_READY:
        metadata, selector = {"name": name}, {"matchLabels": {"app": name}}
        containers = [{"name": "main", "image": "main"}]
        template = {"metadata": {"labels": {"app": name}}, "spec": {"containers": containers}}
        spec = {"replicas": REPLICAS, "selector": selector, "template": template}
        path = "/apis/apps/v1/namespaces/default/replicasets"
        await send(api, "POST", path, {"metadata": metadata, "spec": spec})
        if name in BUDGETS:
            path = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
            spec = BUDGETS[name] | {"selector": selector}
            await send(api, "POST", path, {"metadata": metadata, "spec": spec})


@pytest.mark.real
async def test_ten_nodes_two_at_a_time_through_a_crash_of_the_apiserver():
    async with (
        ControlPlane(controllers=["disruption", "replicaset"]) as plane,
        client.ApiClient(plane.configuration) as api,
        asyncio.TaskGroup() as tasks,
    ):
        await fill(api)
        nodes = Nodes(api)
        playing = tasks.create_task(nodes.run())
        await until(lambda: nodes.ready == dict.fromkeys(LEAST_READY, REPLICAS))
        assert nodes.occupied == set(OLD)
        nodes.least_ready = dict(nodes.ready)

        words = f"drain -l pool=old --max-concurrent=2 --kubeconfig={plane.kubeconfig}".split()
        async with started(*KCACHE, *words) as process:
            async for line in process.stdout:
                if line == b"node/old-4 cordoned\n":
                    break
            await asyncio.to_thread(plane.restart_apiserver)
            assert nodes.occupied & set(OLD), "the drain ended before the crash"
            _, error = await process.communicate()
        print(error.decode(), nodes.least_ready)
        assert process.returncode == 0
        await until(lambda: nodes.ready == dict.fromkeys(LEAST_READY, REPLICAS))
        playing.cancel()

    assert nodes.occupied == set(NEW)
    assert nodes.most_draining == 2
    assert all(nodes.least_ready[name] >= least for name, least in LEAST_READY.items())

import asyncio
import contextlib
import json

import aiohttp
import pytest
from kubernetes_asyncio import client

from examples.worker_spreader import main
from kcache.testing import ControlPlane, FakeApiServer

WEIGHTS = {"eus": 20, "cus": 20, "wus": 60}
LABELS = {"app": "workers"}
DEPLOYMENT = {
    "metadata": {"name": "workers"},
    "spec": {
        "replicas": 0,
        "selector": {"matchLabels": LABELS},
        "template": {
            "metadata": {"labels": LABELS},
            "spec": {"containers": [{"name": "worker", "image": "worker"}]},
        },
    },
}


class Cluster:
    """Stands in for a cluster's nodes, which can run up to `capacity` workers."""

    def __init__(self, api):
        self.apps, self.capacity, self.sizes = client.AppsV1Api(api), 100, [0]

    async def run_workers(self):
        with contextlib.suppress(aiohttp.ClientError, client.ApiException):  # It is down.
            deployment = await self.apps.read_namespaced_deployment("workers", "default")
            if (wanted := deployment.spec.replicas) != self.sizes[-1]:
                self.sizes.append(wanted)
            body = {"status": {"replicas": wanted, "readyReplicas": min(wanted, self.capacity)}}
            await self.apps.patch_namespaced_deployment_status("workers", "default", body)


def merge_kubeconfigs(servers, path):
    merged = {"clusters": [], "users": [], "contexts": []}
    for name, server in servers.items():
        document = json.loads(server.kubeconfig.read_text())
        merged["clusters"].append(document["clusters"][0] | {"name": name})
        merged["users"].append(document["users"][0] | {"name": name})
        merged["contexts"].append({"name": name, "context": {"cluster": name, "user": name}})
    path.write_text(json.dumps(merged))
    return path


@contextlib.asynccontextmanager
async def spreading(servers, folder, *options):
    """Runs the program, and gives its clusters and a way to wait for their sizes."""
    async with contextlib.AsyncExitStack() as stack:
        clusters = {}
        for name, server in servers.items():
            api = await stack.enter_async_context(client.ApiClient(server.configuration))
            clusters[name] = Cluster(api)
            await clusters[name].apps.create_namespaced_deployment("default", DEPLOYMENT)

        async def reach(**sizes):
            async with asyncio.timeout(90):
                while {name: clusters[name].sizes[-1] for name in sizes} != sizes:
                    assert not program.done()
                    await asyncio.sleep(0.02)
                    for name in sizes:
                        await clusters[name].run_workers()

        kubeconfig = merge_kubeconfigs(servers, folder / "kubeconfig")
        arguments = [f"--kubeconfig={kubeconfig}", "--deployment=workers", "--replicas=10"]
        weights = [f"{name}={weight}" for name, weight in WEIGHTS.items()]
        program = asyncio.create_task(main([*arguments, *options, *weights]))
        try:
            yield clusters, reach
        finally:
            program.cancel()
            assert await program is None


def three(kind):
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(kind()) for name in WEIGHTS}


@pytest.fixture
def fakes():
    yield from three(FakeApiServer)


@pytest.fixture
def planes():
    yield from three(ControlPlane)


async def test_an_unhealthy_cluster_s_share_moves_away_and_back(fakes, tmp_path):
    async with spreading(fakes, tmp_path, "--check-period=0.2") as (_, reach):
        await reach(eus=2, cus=2, wus=6)
        with fakes["wus"].faults.respond(500, path="/readyz", times=None):
            await reach(eus=5, cus=5)
        await reach(eus=2, cus=2, wus=6)


async def test_a_full_cluster_is_frozen_and_probed_again(fakes, tmp_path):
    options = "--check-period=0.2", "--timeout=0.5", "--probe-after=0.5"
    async with spreading(fakes, tmp_path, *options) as (clusters, reach):
        clusters["wus"].capacity = 2
        await reach(eus=4, cus=4, wus=2)
        clusters["wus"].capacity = 100
        await reach(eus=2, cus=2, wus=6)


async def test_tolerating_a_loss_adds_workers(fakes, tmp_path):
    async with spreading(fakes, tmp_path, "--tolerate=1") as (_, reach):
        await reach(eus=5, cus=5, wus=6)


async def test_an_unknown_context_is_named(fake_apiserver):
    arguments = [f"--kubeconfig={fake_apiserver.kubeconfig}", "--deployment=a", "--replicas=1"]
    assert "'absent'" in await main([*arguments, "admin=1", "absent=1"])


@pytest.mark.real
async def test_a_stopped_cluster_s_share_moves_away_and_back(planes, tmp_path):
    async with spreading(planes, tmp_path, "--check-period=2") as (clusters, reach):
        await reach(eus=2, cus=2, wus=6)
        await asyncio.to_thread(planes["wus"].stop_apiserver)
        await reach(eus=5, cus=5)
        await asyncio.to_thread(planes["wus"].start_apiserver)
        await reach(eus=2, cus=2, wus=6)
    assert clusters["eus"].sizes[-3:] == clusters["cus"].sizes[-3:] == [2, 5, 2]

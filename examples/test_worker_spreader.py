import asyncio
import contextlib
import json
import logging
import shlex
import signal

import aiohttp
import pytest
from aiohttp import test_utils, web
from kubernetes_asyncio import client

from examples.worker_spreader import main, make_scaler, parse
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
    """Stands in for a cluster's nodes, which start one worker at a time, up to `capacity`."""

    def __init__(self, api):
        self.apps, self.capacity, self.sizes, self.ready = client.AppsV1Api(api), 100, [0], 0

    async def run_workers(self):
        with contextlib.suppress(aiohttp.ClientError, client.ApiException):  # It is down.
            deployment = await self.apps.read_namespaced_deployment("workers", "default")
            if (wanted := deployment.spec.replicas) != self.sizes[-1]:
                self.sizes.append(wanted)
            self.ready = min(wanted, self.capacity, self.ready + 1)
            body = {"status": {"replicas": wanted, "readyReplicas": self.ready}}
            await self.apps.patch_namespaced_deployment_status("workers", "default", body)


class Scene:
    """Three clusters, and replicas of the program. The first cluster is the home."""

    def __init__(self, clusters, arguments):
        self.clusters, self.arguments = clusters, arguments
        self.programs, self.ready_counts = [], []

    def start(self):
        self.programs.append(asyncio.create_task(main(self.arguments)))

    async def stop_oldest(self):
        program = self.programs.pop(0)
        program.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            assert await program is None

    async def run_until(self, condition, names=WEIGHTS):
        async with asyncio.timeout(90):
            while not condition():
                assert not any(program.done() for program in self.programs)
                await asyncio.sleep(0.02)
                for name in names:
                    await self.clusters[name].run_workers()
                    self.ready_counts.append(sum(each.ready for each in self.clusters.values()))

    async def reach(self, **sizes):
        """Wait until these clusters are asked for these sizes, and have them ready."""
        wanted = [(self.clusters[name], size) for name, size in sizes.items()]
        await self.run_until(lambda: all(c.sizes[-1] == c.ready == n for c, n in wanted), sizes)


def settings(fakes):
    return fakes["eus"].objects.get("configmap", "workers-spreader")["data"]


def edit(fakes, **data):
    fakes["eus"].objects.patch("configmap", "workers-spreader", body={"data": data})


def most_asked_for(fakes):
    """The highest total that the clusters were ever scaled to."""
    scalings = [
        (request.time, name, request.json()["spec"]["replicas"])
        for name, fake in fakes.items()
        for request in fake.requests.matching(verb="patch", resource="deployments/scale")
    ]
    sizes, most = {}, 0
    for _, name, size in sorted(scalings):
        sizes[name] = size
        most = max(most, sum(sizes.values()))
    return most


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
    """Gives a Scene in which one replica of the program runs."""
    async with contextlib.AsyncExitStack() as stack:
        clusters = {}
        for name, server in servers.items():
            api = await stack.enter_async_context(client.ApiClient(server.configuration))
            clusters[name] = Cluster(api)
            await clusters[name].apps.create_namespaced_deployment("default", DEPLOYMENT)

        kubeconfig = merge_kubeconfigs(servers, folder / "kubeconfig")
        arguments = [f"--kubeconfig={kubeconfig}", "--deployment=workers", "--replicas=10"]
        weights = [f"{name}={weight}" for name, weight in WEIGHTS.items()]
        scene = Scene(clusters, [*arguments, "--check-period=0.2", *options, *weights])
        for number in signal.SIGINT, signal.SIGTERM:  # Replicas here share the process's handlers.
            stack.callback(signal.signal, number, signal.getsignal(number))
        scene.start()
        try:
            yield scene
        finally:
            while scene.programs:
                await scene.stop_oldest()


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
    async with spreading(fakes, tmp_path) as scene:
        await scene.reach(eus=2, cus=2, wus=6)
        with fakes["wus"].faults.respond(500, path="/readyz", times=None):
            await scene.reach(eus=5, cus=5)
        await scene.reach(eus=2, cus=2, wus=6)


async def test_a_full_cluster_is_frozen_and_probed_again(fakes, tmp_path):
    options = "--timeout=1", "--probe-after=0.5"
    async with spreading(fakes, tmp_path, *options) as scene:
        scene.clusters["wus"].capacity = 2
        await scene.reach(eus=4, cus=4, wus=2)
        scene.clusters["wus"].capacity = 100
        await scene.reach(eus=2, cus=2, wus=6)


async def test_tolerating_a_loss_adds_workers(fakes, tmp_path):
    async with spreading(fakes, tmp_path, "--tolerate=1") as scene:
        await scene.reach(eus=5, cus=5, wus=6)


async def test_no_dip_through_a_migration_a_restart_and_a_change_of_leader(fakes, tmp_path, caplog):
    caplog.set_level(logging.INFO, "worker-spreader")
    async with spreading(fakes, tmp_path, "--step=2") as scene:
        await scene.reach(eus=2, cus=2, wus=6)
        scene.ready_counts.clear()
        new = scene.clusters["cus"]
        new.capacity = 4
        edit(fakes, weights="cus: 1")
        await scene.run_until(lambda: (new.ready, new.sizes[-1]) == (4, 6))

        await scene.stop_oldest()
        scene.start()
        new.capacity = 7
        await scene.run_until(lambda: (new.ready, new.sizes[-1]) == (7, 9))

        scene.start()
        new.capacity = 8
        await scene.run_until(lambda: caplog.text.count("taking the weights") == 2)
        await scene.run_until(lambda: (new.ready, new.sizes[-1]) == (8, 10))
        await scene.stop_oldest()
        new.capacity = 100
        await scene.reach(eus=0, cus=10, wus=0)
        assert (min(scene.ready_counts), most_asked_for(fakes)) == (10, 12)
        assert new.sizes == sorted(new.sizes)
        await scene.run_until(lambda: settings(fakes)["accepted-weights"] == "cus: 1.0\n")


@pytest.mark.parametrize(
    ("lost", "rest"), [("wus", {"eus": 5, "cus": 5}), ("eus", {"cus": 2, "wus": 8})]
)
async def test_the_count_returns_after_the_loss_of_any_cluster(fakes, tmp_path, lost, rest):
    async with spreading(fakes, tmp_path, "--check-timeout=0.5") as scene:
        await scene.reach(eus=2, cus=2, wus=6)
        with fakes[lost].faults.outage():
            scene.clusters[lost].ready, body = 0, {"status": {"readyReplicas": 0}}
            fakes[lost].objects.patch("deployment", "workers", body=body, subresource="status")
            await scene.reach(**rest)
        scene.ready_counts.clear()
        await scene.reach(eus=2, cus=2, wus=6)
        assert min(scene.ready_counts) == 10


async def test_a_frozen_cluster_stays_frozen_under_a_new_leader(fakes, tmp_path):
    async with spreading(fakes, tmp_path, "--timeout=2") as scene:
        scene.clusters["wus"].capacity = 0
        await scene.reach(eus=5, cus=5, wus=0)
        scene.arguments.append("--timeout=600")
        scene.start()
        await scene.stop_oldest()
        edit(fakes, replicas="12")
        await scene.reach(eus=6, cus=6, wus=0)
    assert scene.clusters["wus"].sizes == [0, 6, 0]


async def test_a_bad_edit_is_reported_and_changes_nothing(fakes, tmp_path):
    async with spreading(fakes, tmp_path) as scene:
        await scene.reach(eus=2, cus=2, wus=6)
        for weights, problem in [
            ("eus=1", "CONTEXT: WEIGHT"),
            ("{eus: 1", "flow mapping"),
            ("eus: 1,5", "'1,5'"),
            ("eus: 0", "no healthy cluster has a weight"),
            ("typo: 1", "'typo'"),
        ]:
            edit(fakes, weights=weights)
            await scene.run_until(lambda: problem in settings(fakes)["problem"])  # noqa: B023
        edit(fakes, weights="eus: 20\r\ncus: 20 # As before.\r\nwus: 60\r\n", memory="{")
        await scene.run_until(lambda: not settings(fakes)["problem"])
    assert [cluster.sizes for cluster in scene.clusters.values()] == [[0, 2], [0, 2], [0, 6]]


async def test_the_count_follows_a_command_and_holds_when_that_fails(fakes, tmp_path, caplog):
    (queue := tmp_path / "length").write_text("25\n")
    command = f"--queue-command=cat {shlex.quote(str(queue))}"
    async with spreading(fakes, tmp_path, command, "--stabilization=0") as scene:
        await scene.reach(eus=1, cus=1, wus=3)
        queue.unlink()
        await scene.run_until(lambda: "cat exited with status 1" in caplog.text)
        assert settings(fakes)["replicas"] == "5"
        queue.write_text("50")
        await scene.reach(eus=2, cus=2, wus=6)


async def test_the_count_follows_a_url():
    async def length(request):
        return web.Response(text="31\n")

    async with test_utils.RawTestServer(length) as server:
        options = parse(
            ["--deployment=a", "--replicas=1", f"--queue-url={server.make_url('/')}", "a=1"]
        )
        assert await make_scaler(options).replicas(1) == 7


async def test_an_unknown_context_is_named(fake_apiserver):
    arguments = [f"--kubeconfig={fake_apiserver.kubeconfig}", "--deployment=a", "--replicas=1"]
    assert "'absent'" in await main([*arguments, "admin=1", "absent=1"])


@pytest.mark.real
async def test_a_stopped_cluster_s_share_moves_away_and_back(planes, tmp_path):
    async with spreading(planes, tmp_path, "--check-period=2") as scene:
        await scene.reach(eus=2, cus=2, wus=6)
        await asyncio.to_thread(planes["wus"].stop_apiserver)
        await scene.reach(eus=5, cus=5)
        await asyncio.to_thread(planes["wus"].start_apiserver)
        await scene.reach(eus=2, cus=2, wus=6)
    for name in "eus", "cus":
        sizes = scene.clusters[name].sizes
        assert sizes[:3] == [0, 2, 5] and sizes[2:] == sorted(sizes[2:], reverse=True)

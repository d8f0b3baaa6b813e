"""kcache beside its peers, on one real apiserver in one run. Prints the tables of the docs.

python -m benchmarks.peers [--pods 10000] [--with-kopf] [--chart docs/performance.svg]
"""

import argparse
import asyncio
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from kubernetes_asyncio import client

from benchmarks import replay
from benchmarks.meters import in_own_process, memory
from benchmarks.peers_report import draw, report
from kcache.testing import ControlPlane
from tests import population
from tests.support import create_crd

NAMESPACES = 20
# Those that are close enough for noise to matter are run in turn with client-go, this many times.
ROUNDS = 5
CLOSE = {"kcache": "kcache_lister", "floor": "floor", "kcache, on kubernetes": "kcache_official"}
PEERS = {
    "kubernetes-asyncio, paged list": "stock_list",
    "kubernetes SharedInformer": "shared_informer",
    "lightkube, paged list": "lightkube_list",
    "kopf index": "kopf_index",
}


def client_go(plane):
    """kube-controller-manager with one controller, which holds all pods and nodes."""
    command = [
        plane.kubectl.with_name("kube-controller-manager"),
        f"--kubeconfig={plane.kubeconfig}",
        "--controllers=pod-garbage-collector-controller",
        *("--secure-port=0", "--leader-elect=false", "--v=2"),
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stderr if "Caches are synced" in line and "GC" in line)
            ticks = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
            return {
                "cpu": sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"),
                "held": memory("RssAnon", process.pid),
            }
        finally:
            process.kill()


def median(runs):
    first = runs[0]
    if isinstance(first, dict):
        return {key: median([run[key] for run in runs]) for key in first}
    return None if first is None else statistics.median(runs)


def hold(plane, contestant, count, *resource):
    return in_own_process("contestants", contestant, plane.kubeconfig, count, *resource)


def first_syncs(plane, pods, peers):
    """Fill an empty server, and have each contestant come to hold its pods."""
    empty = client_go(plane)
    sizes = {"nodes": pods // replay.PODS_PER_NODE, "pods": pods, "namespaces": NAMESPACES}
    asyncio.run(population.populate(plane.configuration, **sizes))
    time.sleep(5)  # The server is still collecting its garbage.
    rounds = [
        {name: hold(plane, function, pods) for name, function in CLOSE.items()}
        | {"client-go": {key: value - empty[key] for key, value in client_go(plane).items()}}
        for _ in range(ROUNDS)
    ]
    holding = median(rounds)
    holding["kcache"]["of_client_go"] = [r["kcache"]["cpu"] / r["client-go"]["cpu"] for r in rounds]
    return holding | {name: hold(plane, function, pods) for name, function in peers.items()}


def uniform(pods, recording, peers):
    with ControlPlane() as plane:
        holding = first_syncs(plane, pods, peers)
        kubectl = [plane.kubectl, f"--kubeconfig={plane.kubeconfig}", "get", "--raw"]
        recording.write_bytes(subprocess.check_output([*kubectl, "/api/v1/pods?limit=2000"]))
        return holding


async def fill_mixed(configuration, count):
    await population.populate(
        configuration, nodes=20, pods=count, namespaces=NAMESPACES, make_pod=population.varied_pod
    )
    async with client.ApiClient(configuration) as api:
        await create_crd(api, "example.com")

        async def create(number):
            where = f"namespaces/team-{number % NAMESPACES}"
            secret, widget = (
                make(number, NAMESPACES) for make in (population.secret, population.widget)
            )
            await population.send(api, "POST", f"/api/v1/{where}/secrets", secret)
            await population.send(api, "POST", f"/apis/example.com/v1/{where}/widgets", widget)

        await population.in_parallel(count, create)


def mixed(count):
    with ControlPlane() as plane:
        asyncio.run(fill_mixed(plane.configuration, count))
        return {
            resource: {
                "count": count,
                "kcache": hold(plane, "kcache_lister", count, resource),
                "stock": hold(plane, "stock_list", count, resource),
            }
            for resource in ("pods", "secrets", "widgets")
        }


def replayed(pods, recording):
    with replay.serving(recording) as url:
        events = {
            "stock": in_own_process("replay", "stock_events", url, pods, 3000),
            "kcache": in_own_process("replay", "kcache_events", url, pods, pods * 20),
            "changes": pods * 20,
        }
        sizes = (pods * 3 // 2, pods * 15)
        return events, {size: in_own_process("replay", "growth", url, size) for size in sizes}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=int, default=10_000, help="at least 5000")
    parser.add_argument("--chart", type=Path, help="where to draw the first table")
    parser.add_argument("--with-kopf", action="store_true", help="which adds half an hour")
    arguments = parser.parse_args()
    peers = {n: f for n, f in PEERS.items() if arguments.with_kopf or "kopf" not in n}
    with tempfile.TemporaryDirectory() as folder:
        recording = Path(folder, "pods.json")
        holding = uniform(arguments.pods, recording, peers)
        events, growth = replayed(arguments.pods, recording)
    report(arguments.pods, holding, events, growth, mixed(arguments.pods // 2))
    if arguments.chart:
        draw(arguments.pods, holding, arguments.chart)


if __name__ == "__main__":
    main()

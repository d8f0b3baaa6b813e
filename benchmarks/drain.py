"""What it costs a real control plane to drain every node while every budget is exhausted.

python -m benchmarks.drain [--seconds 120] [--only live drainer] [--chart docs/drain.svg]
"""

import argparse
import asyncio
import contextlib
import json
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kubernetes_asyncio import client

import kcache
from benchmarks.drain_chart import amount, draw
from benchmarks.drain_meters import USER, Audit, Relay, etcd_page, read_meters
from kcache.drain import Drainer
from kcache.testing import ControlPlane
from tests.population import PODS_PER_OWNER, pod, populate, send
from tests.support import MERGE, until

NAMESPACES = 20
# machine-controller-manager's pause between evictions of a blocked pod.
ROUND = 20
OPENINGS = 10
ALL_BUDGETS = "/apis/policy/v1/poddisruptionbudgets"


async def poll(api, nodes):
    """For each node and each round: list its pods, then try to evict them all at once."""
    v1 = client.CoreV1Api(api)

    async def call(method, *arguments, **options):
        # Undecoded, so that the client's own speed does not limit what it sends.
        response = await method(*arguments, **options, _preload_content=False)
        return response.status, await response.read()

    async def evict(metadata):
        name = {"name": metadata["name"], "namespace": metadata["namespace"]}
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": name}
        status, text = await call(v1.create_namespaced_pod_eviction, **name, body=body)
        assert status == 429, text

    async def drain(node):
        await call(v1.patch_node, node, {"spec": {"unschedulable": True}})
        while True:
            next_round = time.monotonic() + ROUND
            selector = f"spec.nodeName={node}"
            _, text = await call(v1.list_pod_for_all_namespaces, field_selector=selector)
            await together(evict(item["metadata"]) for item in json.loads(text)["items"])
            await asyncio.sleep(next_round - time.monotonic())

    await together(map(drain, nodes))


async def together(coroutines):
    async with asyncio.TaskGroup() as group:
        for coroutine in coroutines:
            group.create_task(coroutine)


def configuration(plane, url):
    relayed = plane.configuration_for(USER)
    relayed.host = url
    return relayed


async def live_lists(plane, url, nodes):
    async with client.ApiClient(configuration(plane, url)) as api:
        await poll(api, nodes)


async def cached_lists(plane, url, nodes):
    options = {"cache": [client.V1Pod], "throttle": None, "discovery_cache": None}
    async with kcache.ApiClient(configuration(plane, url), **options) as api:
        await poll(api, nodes)


async def run_drain(program, plane, url, *words):
    flags = [f"--kubeconfig={plane.kubeconfig}", f"--context={USER}", f"--server={url}"]
    program = ["env", "KUBERC=off", *program]
    process = await asyncio.create_subprocess_exec(
        *program, *flags, "drain", *words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        raise RuntimeError(f"{program} ended, with code {await process.wait()}")
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def kubectl(plane, url, nodes):
    """A process for each node, since one process drains its nodes in turn."""
    with tempfile.TemporaryDirectory() as cache:
        program = [plane.kubectl, f"--cache-dir={cache}"]
        await together(run_drain(program, plane, url, node) for node in nodes)


async def command(plane, url, nodes):
    with tempfile.TemporaryDirectory() as cache:
        program = ["env", f"XDG_CACHE_HOME={cache}", sys.executable, "-m", "kcache"]
        flags = [f"--max-concurrent={len(nodes)}", "--replacement-timeout=0"]  # As kubectl.
        await run_drain(program, plane, url, *nodes, *flags)


async def drainer(plane, url, nodes):
    async with kcache.ApiClient(configuration(plane, url), discovery_cache=None) as api:
        await together(map(Drainer(api).drain, nodes))


CONTENDERS = {
    "live": ("(a) live lists", live_lists),
    "cached": ("(b) cached lists", cached_lists),
    "kubectl": ("(c) kubectl drain", kubectl),
    "command": ("(d) kcache drain", command),
    "drainer": ("(e) Drainer", drainer),
}


async def prepare(plane, admin, nodes, pods):
    """Gives the paths of the budgets, one for each ReplicaSet, once all are exhausted."""
    await populate(plane.configuration, nodes=nodes, pods=pods, namespaces=NAMESPACES)
    group = {"apiGroup": "rbac.authorization.k8s.io"}
    binding = {
        "metadata": {"name": USER},
        "roleRef": {"kind": "ClusterRole", "name": "cluster-admin", **group},
        "subjects": [{"kind": "User", "name": USER, **group}],
    }
    await send(admin, "POST", "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", binding)
    paths = []
    for first in range(0, pods, PODS_PER_OWNER):
        metadata = pod(first, nodes, NAMESPACES)[0]["metadata"]
        app = metadata["labels"]["app"]
        path = f"/apis/policy/v1/namespaces/{metadata['namespace']}/poddisruptionbudgets"
        spec = {"maxUnavailable": 0, "selector": {"matchLabels": {"app": app}}}
        await send(admin, "POST", path, {"metadata": {"name": app}, "spec": spec})
        paths.append(f"{path}/{app}")

    async def are_counted():
        budgets = (await send(admin, "GET", ALL_BUDGETS))["items"]
        return sum(budget["status"]["currentHealthy"] for budget in budgets) == pods

    await until(are_counted, timeout=300)
    return paths


async def time_openings(admin, audit, budgets):
    """From sending the edit that opens a budget to the server's acceptance of an eviction."""
    delays = []
    for path in budgets[:OPENINGS]:
        count, began = len(audit.evictions()), time.time()
        await send(admin, "PATCH", path, {"spec": {"maxUnavailable": 1}}, MERGE)
        await until(lambda count=count: len(audit.evictions()) > count)
        delays.append(audit.evictions()[count] - began)
        await asyncio.sleep(0.5)
    return delays


async def measure(options):
    nodes = [f"node-{number}" for number in range(options.nodes)]
    results, delays = {}, []
    async with contextlib.AsyncExitStack() as stack:
        audit = Audit(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        # etcd's progress reports would add some 6 kB a second that no client has caused.
        plane = ControlPlane(
            controllers=["disruption"], apiserver_flags=audit.flags, watch_progress=False
        )
        await stack.enter_async_context(plane)
        admin = await stack.enter_async_context(client.ApiClient(plane.configuration))
        relay = await stack.enter_async_context(Relay(plane.url))
        budgets = await prepare(plane, admin, options.nodes, options.pods)
        server = (await send(admin, "GET", "/version"))["gitVersion"]
        etcd = json.loads(await etcd_page(plane, "/version"))["etcdserver"]
        print(f"Kubernetes {server}, etcd {etcd}, {len(budgets)} budgets", flush=True)
        for name, (label, contender) in CONTENDERS.items():
            if name not in options.only:
                continue
            for node in nodes:
                body = {"spec": {"unschedulable": False}}
                await send(admin, "PATCH", f"/api/v1/nodes/{node}", body, MERGE)
            await asyncio.sleep(5)  # For the server to finish what the last contender left.
            marks = [await read_meters(plane, audit, relay)]
            async with asyncio.TaskGroup() as group:
                # Half a second late, so that a round that is due at a mark falls after it.
                task = group.create_task(later(0.5, contender(plane, relay.url, nodes)))
                for _ in range(2):
                    await asyncio.sleep(options.seconds / 2)
                    marks.append(await read_meters(plane, audit, relay))
                assert not audit.evictions(), "a budget was open"
                if name == "drainer":
                    delays = await time_openings(admin, audit, budgets)
                task.cancel()
            results[label] = (marks[2].since(marks[0]), marks[2].since(marks[1]))
            print(label, *results[label], flush=True)
    return results, delays


async def later(seconds, work):
    await asyncio.sleep(seconds)
    await work


def report(results, delays):
    for window, heading in enumerate(("Whole run", "Second half")):
        print(f"\n{heading:20}{'requests':>10}{'to the client':>16}{'sent by etcd':>16}")
        for label, costs in results.items():
            requests, to_client, from_etcd = costs[window]
            print(
                f"{label:20}{requests:10,}{amount(to_client, 'B'):>16}{amount(from_etcd, 'B'):>16}"
            )
    print()
    live, ours = (results.get(CONTENDERS[name][0]) for name in ("live", "drainer"))
    for window, heading, target in ((0, "Whole run", 20), (1, "Once blocked", 100)):
        for meter in ("requests", "etcd_bytes") if live and ours else ():
            ratio = getattr(live[window], meter) / max(getattr(ours[window], meter), 1)
            verdict = "met" if ratio >= target else "MISSED"
            print(f"{heading}, {meter}: (a)/(e) = {ratio:,.0f}. Target {target}: {verdict}")
    if delays:
        print(
            f"First eviction after a budget opens: median {statistics.median(delays):.3f} s, worst"
            f" of {len(delays)} {max(delays):.3f} s. Target 1 s: "
            + ("met" if max(delays) <= 1 else "MISSED")
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=20)
    parser.add_argument("--pods", type=int, default=2000)
    parser.add_argument("--seconds", type=float, default=120, help="for each contender")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=[*CONTENDERS])
    parser.add_argument("--chart", type=Path, help="draw the table to this SVG or PNG file")
    options = parser.parse_args()
    # The drainer would warn of each budget on each node.
    logging.getLogger("kcache").setLevel(logging.ERROR)
    results, delays = asyncio.run(measure(options))
    report(results, delays)
    if options.chart:
        title = f"{options.nodes} blocked drains, {options.pods:,} pods, {options.seconds:g} s"
        draw(results, title, options.chart)


if __name__ == "__main__":
    main()

"""`kcache drain` beside `kubectl drain`, on a pool of nodes in a large real cluster.

python -m benchmarks.drain_pool [--pods 50000] [--pool 100] [--at-a-time 2] [--blocked 5]

First every budget is closed, and each command is metered minute by minute. Then the budgets are
deleted, and each command drains a pool of its own.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from kubernetes_asyncio import client

from benchmarks.drain_meters import Audit, Relay, etcd_page
from kcache.testing import ControlPlane
from tests.population import PODS_PER_OWNER, in_parallel, pod, populate, send
from tests.support import MERGE, until

NAMESPACES = 20
PODS_PER_NODE = 50
# Between the starts of blocked kubectls. On a small server, their lists time out if they coincide.
STAGGER = 20
# What a request adds to a run's weight, beside the bytes of its reply.
REQUEST_WEIGHT = 20_000
RBAC = "/apis/rbac.authorization.k8s.io/v1"
WEBHOOKS = "admissionregistration.k8s.io"
# Each user's API groups. One who cannot rule out webhooks behaves as one who has found some.
GROUPS = ["", "apps", "policy", "storage.k8s.io"]
USERS = {"kubectl": GROUPS, "kcache": [*GROUPS, WEBHOOKS], "kcache-webhooks": GROUPS}


class Load(NamedTuple):
    requests: int
    bytes: int

    @property
    def weight(self):
        return self.bytes + REQUEST_WEIGHT * self.requests

    def since(self, earlier):
        return Load(self.requests - earlier.requests, self.bytes - earlier.bytes)

    def __str__(self):
        size, weight = self.bytes / 1e6, self.weight / 1e6
        return f"{self.requests:7,} requests {size:8.2f} MB, weight {weight:8.2f} MB"


def account(name):
    return f"system:serviceaccount:default:{name}"


class Contender:
    """One command, with a user and a relay of its own, so that several can be metered at once."""

    def __init__(self, name, plane, audit, relay, token, home):
        self.name = name
        self.peak_memory = 0
        """The sum, over its processes, of each one's largest resident size, in bytes."""
        self._plane, self._audit, self._relay, self._home = plane, audit, relay, home
        self._flags = [f"--kubeconfig={plane.kubeconfig}", f"--server={relay.url}"]
        self._flags.append(f"--token={token}")

    def load(self):
        return Load(self._audit.requests(account(self.name)), self._relay.bytes)

    async def drain(self, nodes, at_a_time, stagger=0):
        """kubectl drains its nodes in turn, so it gets a process for each node at a time."""
        if self.name == "kubectl":
            lines = [[self._plane.kubectl, "drain", *nodes[n::at_a_time]] for n in range(at_a_time)]
        else:
            # No controller runs, so no pod is replaced.
            flags = [f"--max-concurrent={at_a_time}", "--replacement-timeout=0"]
            lines = [[sys.executable, "-m", "kcache", "drain", *nodes, *flags]]
        self.peak_memory = 0
        async with asyncio.TaskGroup() as group:
            for line in lines:
                group.create_task(self._run(line))
                await asyncio.sleep(stagger)

    async def _run(self, line):
        environment = {"HOME": str(self._home), "PATH": os.environ["PATH"]}
        with tempfile.TemporaryFile() as errors:
            process = await asyncio.create_subprocess_exec(
                *line, *self._flags, env=environment, stdout=subprocess.DEVNULL, stderr=errors
            )
            peak = 0
            try:
                while process.returncode is None:
                    peak = max(peak, peak_memory(process.pid))
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(process.wait(), 1)
            finally:
                self.peak_memory += peak
                with contextlib.suppress(ProcessLookupError):
                    process.kill()
                await process.wait()
            errors.seek(0)
            assert process.returncode == 0, errors.read().decode()[-2000:]


def peak_memory(pid):
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    return 0


async def log_in(admin, name):
    """Make a service account with its rights, and return its token."""
    accounts, metadata = "/api/v1/namespaces/default/serviceaccounts", {"metadata": {"name": name}}
    rules = [{"apiGroups": USERS[name], "resources": ["*"], "verbs": ["*"]}]
    binding = {
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": "default"}],
    }
    await send(admin, "POST", accounts, metadata)
    await send(admin, "POST", f"{RBAC}/clusterroles", metadata | {"rules": rules})
    await send(admin, "POST", f"{RBAC}/clusterrolebindings", metadata | binding)
    request = {"spec": {"expirationSeconds": 86400}}
    return (await send(admin, "POST", f"{accounts}/{name}/token", request))["status"]["token"]


def budgets_of(namespace):
    return f"/apis/policy/v1/namespaces/{namespace}/poddisruptionbudgets"


async def close_budgets(admin, pods):
    """One for each ReplicaSet, so that every pod of a node has another."""

    async def create(number):
        metadata = pod(number * PODS_PER_OWNER, 1, NAMESPACES)[0]["metadata"]
        app, path = metadata["labels"]["app"], budgets_of(metadata["namespace"])
        spec = {"maxUnavailable": 0, "selector": {"matchLabels": {"app": app}}}
        await send(admin, "POST", path, {"metadata": {"name": app}, "spec": spec})
        counts = dict.fromkeys(("currentHealthy", "desiredHealthy", "expectedPods"), PODS_PER_OWNER)
        status = {"observedGeneration": 1, "disruptionsAllowed": 0, **counts}
        await send(admin, "PATCH", f"{path}/{app}/status", {"status": status}, MERGE)

    await in_parallel(pods // PODS_PER_OWNER, create)


async def measure_blocked(contenders, pools, options):
    """kubectl's load is level once it has begun, so its last minute stands for all the others."""
    minutes = {}

    async def run(contender, pool):
        marks = [contender.load()]
        async with asyncio.TaskGroup() as group:
            drain = group.create_task(contender.drain(pool, options.blocked, STAGGER))
            for _ in range(options.minutes):
                await asyncio.sleep(60)
                marks.append(contender.load())
            drain.cancel()
        minutes[contender.name] = [now.since(then) for then, now in itertools.pairwise(marks)]

    async with asyncio.TaskGroup() as group:
        for contender, pool in zip(contenders, pools, strict=True):
            group.create_task(run(contender, pool))
    for name, loads in minutes.items():
        print(f"\n{options.blocked} nodes blocked: {name}")
        shares = [load.weight / minutes["kubectl"][-1].weight for load in loads]
        for minute, (load, share) in enumerate(zip(loads, shares, strict=True), 1):
            print(f"  minute {minute}: {load}, {share:7.2%} of kubectl's last")
        if name != "kubectl" and shares[1:]:
            print(f"  Under 1% in each further minute: {verdict(max(shares[1:]) < 0.01)}")


async def measure_open(admin, contenders, pools, options):
    """kcache goes first, so kubectl finds a server that holds fewer pods."""
    print("\nNothing blocks", flush=True)
    results = {}
    for contender, pool in zip(contenders, pools, strict=True):
        before, began = contender.load(), time.monotonic()
        await contender.drain(pool, options.at_a_time)
        seconds, load = results[contender.name] = (
            time.monotonic() - began,
            contender.load().since(before),
        )
        for node in pool:
            query = f"fieldSelector=spec.nodeName%3D{node}&resourceVersion=0"
            assert not (await send(admin, "GET", f"/api/v1/pods?{query}"))["items"]
        memory = contender.peak_memory / 2**20
        print(f"  {contender.name:8}{seconds:6.0f} s {load}, {memory:.0f} MiB", flush=True)
    (our_time, ours), (their_time, theirs) = results["kcache"], results["kubectl"]
    print(f"  Time {our_time / their_time:.2f}. No slower: {verdict(our_time <= their_time)}")
    ratio = ours.weight / theirs.weight
    print(f"  Weight {ratio:.2f}. At most 1.5: {verdict(ratio <= 1.5)}")


def verdict(is_met):
    return "met" if is_met else "MISSED"


async def measure(options):
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        audit = Audit(folder, [account(name) for name in USERS])
        plane = await stack.enter_async_context(ControlPlane(apiserver_flags=audit.flags))
        admin = await stack.enter_async_context(client.ApiClient(plane.configuration))
        server = (await send(admin, "GET", "/version"))["gitVersion"]
        etcd = json.loads(await etcd_page(plane, "/version"))["etcdserver"]
        print(f"Kubernetes {server}, etcd {etcd}, {options.pods:,} pods", flush=True)
        contenders = {}
        for name in USERS:
            relay = await stack.enter_async_context(Relay(plane.url))
            token = await log_in(admin, name)
            contenders[name] = Contender(name, plane, audit, relay, token, folder / name)
        nodes = options.pods // PODS_PER_NODE
        await populate(plane.configuration, nodes=nodes, pods=options.pods, namespaces=NAMESPACES)
        pools = [
            [f"node-{number * options.pool + n}" for n in range(options.pool)]
            for number in range(5)
        ]
        if options.minutes:
            await close_budgets(admin, options.pods)
            await measure_blocked(list(contenders.values()), pools[2:], options)
            for number in range(NAMESPACES):
                await send(admin, "DELETE", budgets_of(f"team-{number}"))

            async def are_gone():
                everywhere = "/apis/policy/v1/poddisruptionbudgets?resourceVersion=0"
                return not (await send(admin, "GET", everywhere))["items"]

            await until(are_gone)
        await measure_open(admin, [contenders["kcache"], contenders["kubectl"]], pools[:2], options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=int, default=50_000, help=f"{PODS_PER_NODE} on each node")
    parser.add_argument("--pool", type=int, default=100, help="nodes that each command drains")
    parser.add_argument("--at-a-time", type=int, default=2, help="while nothing blocks")
    parser.add_argument(
        "--blocked", type=int, default=5, help="nodes at a time, while budgets block"
    )
    parser.add_argument("--minutes", type=int, default=11, help="for which the budgets block")
    options = parser.parse_args()
    if (
        not max(options.at_a_time, options.blocked)
        <= options.pool
        <= options.pods // PODS_PER_NODE // 5
    ):
        parser.error("--pool must be at least the nodes at a time, and at most a fifth of all")
    asyncio.run(measure(options))


if __name__ == "__main__":
    main()

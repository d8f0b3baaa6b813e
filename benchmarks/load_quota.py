"""Three submitters share a LoadQuota, on a real apiserver with the Job controller.

python -m benchmarks.load_quota [--jobs 250] [--changes-per-second 100] [--chart FILE.svg]

It fails unless every Job exists once, and the changes of Jobs and pods stay near the quota. If
the last change comes long after the last create, the machine could not keep up: lower the quota.
"""

import argparse
import asyncio
import bisect
import contextlib
import itertools
import json
import subprocess
import sys
import time

import aiohttp
from kubernetes_asyncio import client

from benchmarks.budgets import etcd_puts
from examples import batch_jobs
from kcache.testing import ControlPlane
from tests.support import until

SUBMITTERS = "abc"
SETTLING, WINDOW, LOWEST, HIGHEST = 20, 10, 0.70, 1.25
# What the stand-in for the scheduler and the kubelet does to a pod, and after how many seconds.
POD_LIFE = (0.2, "Bound"), (0.3, "Pending"), (1, "Running"), (2, "Succeeded")


class Recording:
    """When Jobs and pods changed, by plain watches, and etcd's own count of puts."""

    def __init__(self, plane, api, namespace):
        self.plane, self.namespace = plane, namespace
        self.core, self.batch = client.CoreV1Api(api), client.BatchV1Api(api)
        self.changes, self.puts, self.created, self.complete = [], [], [], set()

    async def run(self, started):
        async with asyncio.TaskGroup() as self.tasks:
            for method in self.batch.list_namespaced_job, self.core.list_namespaced_pod:
                version = (await method(self.namespace)).metadata.resource_version
                self.tasks.create_task(self._watch(method, version))
            started.set()
            async with aiohttp.ClientSession() as session:
                while True:
                    self.puts.append(await etcd_puts(self.plane, session))
                    await asyncio.sleep(2)

    async def _watch(self, method, version):
        while True:  # The server ends a watch that falls behind.
            options = {"watch": True, "resource_version": version, "_request_timeout": 3600}
            async with await method(self.namespace, _preload_content=False, **options) as response:
                async for line in response.content:
                    event = json.loads(line)
                    version = event["object"]["metadata"]["resourceVersion"]
                    self._see(event["type"], event["object"])

    def _see(self, type, item):
        self.changes.append(now := time.perf_counter())
        name = item["metadata"]["name"]
        if (type, item["kind"]) == ("ADDED", "Pod"):
            self.tasks.create_task(self._run_pod(name))
        elif type == "ADDED":
            self.created.append((now, name))
        elif item["status"].get("completionTime"):
            self.complete.add(name)

    async def _run_pod(self, name):
        for seconds, phase in POD_LIFE:
            await asyncio.sleep(seconds)
            if phase == "Bound":
                call = self.core.create_namespaced_pod_binding
                body = {"metadata": {"name": name}, "target": {"name": "node"}}
            else:
                call = self.core.patch_namespaced_pod_status
                ready = {"type": "Ready", "status": str(phase == "Running")}
                body = {"status": {"phase": phase, "conditions": [ready]}}
            async with await call(name, self.namespace, body, _preload_content=False) as response:
                response.raise_for_status()
                await response.read()

    def load(self, start, seconds):
        count = bisect.bisect(self.changes, start + seconds) - bisect.bisect(self.changes, start)
        return count / seconds

    def put_rates(self):
        """Seconds since the first create, and the puts a second then."""
        began = self.created[0][0]
        pairs = itertools.pairwise(self.puts)
        return [(b[1] - began, (b[0] - a[0]) / (b[1] - a[1])) for a, b in pairs if b[1] > began]


async def submit(plane, *arguments):
    command = sys.executable, batch_jobs.__file__, f"--kubeconfig={plane.kubeconfig}", "--start"
    process = await asyncio.create_subprocess_exec(*command, *arguments, stdout=subprocess.DEVNULL)
    try:
        if code := await process.wait():
            raise SystemExit(f"a submitter exited with status {code}")
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()


async def measure(plane, namespace, jobs, quota):
    async with client.ApiClient(plane.configuration) as api, asyncio.timeout(1200):
        await client.CoreV1Api(api).create_namespace({"metadata": {"name": namespace}})
        recording, started = Recording(plane, api, namespace), asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(recording.run(started))
            await started.wait()
            options = f"--namespace={namespace}", f"--jobs={jobs}", f"--changes-per-second={quota}"
            await asyncio.gather(*(submit(plane, f"--name={n}", *options) for n in SUBMITTERS))
            await until(lambda: len(recording.complete) == jobs * len(SUBMITTERS), timeout=1200)
            await asyncio.sleep(4)  # So that the last samples show the load ending.
            running.cancel()
    return recording


def report(recording, jobs, quota):
    """Print how it went, and return whether that was well."""
    began, ended = recording.created[0][0], recording.created[-1][0]
    starts = range(SETTLING, int(ended - began) - WINDOW + 1)
    windows = [recording.load(began + start, WINDOW) / quota for start in starts]
    if not windows:
        raise SystemExit("the batch ended too soon to judge; give it more --jobs")
    names = sorted(name for _, name in recording.created)
    once = names == sorted(f"{name}-{number}" for name in SUBMITTERS for number in range(jobs))
    last = {name[0]: at - began for at, name in recording.created}
    print(f"{len(names)} Jobs, {'each once' if once else 'NOT each once'}")
    print(f"{len(recording.changes) / len(names):.1f} changes for each")
    print("The submitters ended after", ", ".join(f"{last[name]:.0f} s" for name in SUBMITTERS))
    print(f"The last change came {recording.changes[-1] - ended:.0f} s after the last create")
    print(
        f"{len(windows)} windows of {WINDOW} s: {min(windows):.0%} to {max(windows):.0%} of quota"
    )
    return once and min(windows) >= LOWEST and max(windows) <= HIGHEST


def draw(recordings, quota, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.hashsalt": "quota", "svg.fonttype": "none", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
    for (name, recording), colour in zip(recordings.items(), ("#1f4e79", "#c0504d"), strict=True):
        axes.plot(*zip(*recording.put_rates(), strict=True), color=colour, label=name)
    axes.axhline(quota, color="grey", linestyle=":", label="The quota, on Jobs and pods")
    axes.set(xlabel="Seconds", ylabel="etcd puts a second", xlim=0, ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=250, help="for each submitter")
    parser.add_argument("--changes-per-second", type=float, default=100)
    parser.add_argument("--chart", help="also run without the quota, and draw both to this file")
    options = parser.parse_args()
    quota = options.changes_per_second
    async with ControlPlane(controllers=["job"]) as plane:
        recordings = {"With the quota": await measure(plane, "with", options.jobs, quota)}
        passed = report(recordings["With the quota"], options.jobs, quota)
        if options.chart:
            recordings["Without"] = await measure(plane, "without", options.jobs, 0)
            draw(recordings, quota, options.chart)
    for name, recording in recordings.items():
        rates = recording.put_rates()
        peak = max(rate for _, rate in rates)
        print(f"{name}: at most {peak:.0f} etcd puts a second, over {rates[-1][0]:.0f} s")
    return None if passed else "The quota did not hold."


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))

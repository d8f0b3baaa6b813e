"""Churn, killed apiservers and silenced watches on a real control plane, for ten minutes.

python -m tests.benchmarks.soak [--seconds 600]

Fails unless it ends with the cache equal to the server, the replayed events equal to the cache,
every own write read back, and flat memory.
"""

import argparse
import asyncio
import collections
import contextlib
import gc
import itertools
import random
import statistics
import time

import aiohttp
from kubernetes_asyncio import client

import kcache
from kcache.testing import ControlPlane
from tests.benchmarks import population
from tests.benchmarks.meters import memory
from tests.benchmarks.population import send
from tests.proxy import Proxy
from tests.support import MERGE, Replay, identities

PODS = 1000
WRITES_PER_SECOND = 50
SECONDS_BETWEEN_FAULTS = 20
MAX_STALENESS = 10
MOST_GROWTH_MIB = 5
PATH = "/api/v1/namespaces/team-0/pods"
OUTAGE = (aiohttp.ClientError, client.ApiException, TimeoutError)


async def churn(api, counts):
    """Another process's writes: mostly updates, and now and then a pod is replaced."""
    rng = random.Random(0)
    alive = [each["metadata"]["name"] for each in (await send(api, "GET", PATH))["items"]]
    for step in itertools.count(PODS):
        place = rng.randrange(len(alive))
        with contextlib.suppress(*OUTAGE):
            if rng.random() < 0.8:
                change = {"metadata": {"labels": {"step": f"{step}"}}}
                await send(api, "PATCH", f"{PATH}/{alive[place]}", change, MERGE)
            else:
                body, _ = population.pod(step, 10, 1)
                del body["metadata"]["ownerReferences"]
                await send(api, "POST", PATH, body)
                old, alive[place] = alive[place], body["metadata"]["name"]
                await send(api, "DELETE", f"{PATH}/{old}")
            counts["others' writes"] += 1
        await asyncio.sleep(1 / WRITES_PER_SECOND)


async def write_and_read_back(api, counts):
    v1 = client.CoreV1Api(api)
    body, _ = population.pod(0, 1, 1)
    body["metadata"] = {"name": "own"}
    await v1.create_namespaced_pod("team-0", body)
    for step in itertools.count():
        with contextlib.suppress(*OUTAGE):
            await v1.patch_namespaced_pod(
                "own", "team-0", {"metadata": {"labels": {"n": f"{step}"}}}
            )
            read = await v1.read_namespaced_pod("own", "team-0")
            counts["own writes"] += 1
            counts["own writes not read back"] += read.metadata.labels["n"] != f"{step}"
        await asyncio.sleep(0.2)


async def inject_faults(plane, proxy, counts, until):
    for fault in itertools.cycle(["silenced watches", "kill -9", "cut watches"]):
        await asyncio.sleep(min(SECONDS_BETWEEN_FAULTS, until - time.monotonic()))
        if time.monotonic() >= until:
            return
        if fault == "kill -9":
            counts[fault] += 1
            await asyncio.to_thread(plane.restart_apiserver)
        elif proxy.open_watches:
            counts[fault] += 1
            (proxy.silence_watches if fault == "silenced watches" else proxy.cut_watches)()


async def sample_memory(samples, *logs):
    while True:
        for log in logs:  # The harness's own records.
            log.clear()
        gc.collect()
        samples.append(memory())
        await asyncio.sleep(5)


async def soak(seconds):
    counts, samples = collections.Counter({"own writes not read back": 0}), []
    async with ControlPlane() as plane, Proxy(plane.configuration) as proxy:
        await population.populate(plane.configuration, nodes=10, pods=PODS, namespaces=1)
        options = {"max_staleness": MAX_STALENESS, "discovery_cache": None}
        async with (
            client.ApiClient(plane.configuration) as stock,
            kcache.ApiClient(proxy.configuration, cache=[client.V1Pod], **options) as api,
        ):
            informer = api.informer(client.V1Pod)
            replay = Replay(informer)
            informer.add_handler(on_add=lambda _: asyncio.Event().wait())  # Stuck throughout.
            await informer.wait_synced()
            async with asyncio.TaskGroup() as group:
                logs = proxy.requests, replay.events, replay.errors
                load = [churn(stock, counts), write_and_read_back(api, counts)]
                tasks = [group.create_task(work) for work in (*load, sample_memory(samples, *logs))]
                await inject_faults(plane, proxy, counts, time.monotonic() + seconds)
                for task in tasks:
                    task.cancel()
            await asyncio.sleep(2)  # For a cancelled write that is still on its way.
            expected = (await send(stock, "GET", PATH))["items"]
            deadline = time.monotonic() + 120
            while replay.objects != identities(expected) and time.monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            cached = [
                pod.to_dict() | {"kind": None, "api_version": None} for pod in informer.list()
            ]
            served = (await client.CoreV1Api(stock).list_namespaced_pod("team-0")).to_dict()[
                "items"
            ]
            replayed = replay.objects == identities(informer.list()) and not replay.faults
            return counts, samples, api.statistics(), cached == served, replayed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    counts, samples, stats, same, replayed = asyncio.run(soak(parser.parse_args().seconds))
    size = len(samples) // 4
    quarters = [statistics.median(samples[n * size : (n + 1) * size]) for n in range(4)]
    health = stats.informers[0]
    print(dict(counts))
    print(f"events {health.events}, lists {health.lists}, watches {health.watches}")
    print(f"hits {stats.hits}, live reads {dict(stats.live_reads)}")
    print(f"stuck handler's backlog {health.handler_backlog} for {health.objects} objects")
    print("process memory by quarter, MiB:", *(f"{each:.1f}" for each in quarters))
    checks = {
        "cache equals server": same,
        "replayed events equal cache": replayed,
        "own writes read back": not counts["own writes not read back"],
        # The first quarter is spent warming the allocator.
        "memory flat": quarters[3] - quarters[1] < MOST_GROWTH_MIB,
    }
    for name, passed in checks.items():
        print(f"{name}: {'yes' if passed else 'NO'}")
    raise SystemExit(not all(checks.values()))


if __name__ == "__main__":
    main()

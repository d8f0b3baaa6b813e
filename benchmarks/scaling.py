"""Costs that should not grow: a first page with the cache's size, an event with its watchers.

python -m benchmarks.scaling [--pods 100000] [--watches 1000]
"""

import argparse
import asyncio
import contextlib
import json
import statistics
import tempfile
import threading
import time
from pathlib import Path

from kubernetes_asyncio import client

import kcache
from benchmarks import replay
from benchmarks.peers_report import duration, table
from kcache.testing import FakeApiServer
from tests import population

ROUNDS = 7
LISTS = 200
EVENTS = 100
FEW_PODS = 1000


async def _medians(*measures):
    """Takes turns, so that all see the same noise."""
    rounds = [[await measure() for measure in measures] for _ in range(ROUNDS)]
    return [statistics.median(each) for each in zip(*rounds, strict=True)]


def _pod(number):
    body, status = population.pod(number, 1, 1)
    body["metadata"]["ownerReferences"][0]["uid"] = "owner"
    return body | {"status": status}


async def first_page(url, *sizes):
    """CPU seconds for a cached list with `limit=1`, for each size of the cache."""

    async def prepare(size):
        configuration = client.Configuration(host=f"{url}/{size}/0")
        options = {"cache": ["pods"], "max_staleness": 3600, "discovery_cache": None}
        api = await stack.enter_async_context(kcache.ApiClient(configuration, **options))
        await api.wait_synced(1800)
        v1 = client.CoreV1Api(api)

        async def measure():
            began = time.thread_time()
            for _ in range(LISTS):
                assert len((await v1.list_pod_for_all_namespaces(limit=1)).items) == 1
            return (time.thread_time() - began) / LISTS

        return measure

    async with contextlib.AsyncExitStack() as stack:
        return await _medians(*[await prepare(size) for size in sizes])


async def one_event(server, pods, watches):
    """CPU seconds for an event on one pod, while so many pods have a served watch each.

    Only this thread is counted. The server and the writer have their own.
    """
    names, delivered = [pod["metadata"]["name"] for pod in pods], threading.Semaphore(0)

    def write():
        for _ in range(EVENTS):
            change = {"metadata": {"annotations": {"changed": str(time.time_ns())}}}
            server.objects.patch("pods", names[0], "team-0", body=change)
            assert delivered.acquire(timeout=60)

    async def follow(response):
        async with response:
            async for _ in response.content:
                delivered.release()

    async with kcache.ApiClient(server.configuration, cache=["pods"], discovery_cache=None) as api:
        call = client.CoreV1Api(api).list_namespaced_pod
        version = (await call("team-0", limit=1)).metadata.resource_version
        options = {"watch": True, "resource_version": version, "_preload_content": False}
        followers = [
            asyncio.create_task(
                follow(await call("team-0", field_selector=f"metadata.name={name}", **options))
            )
            for name in names[:watches]
        ]
        await api.wait_caught_up()
        began = time.thread_time()
        await asyncio.to_thread(write)
        seconds = (time.thread_time() - began) / EVENTS
        assert (api.statistics().watch_hits, len(server.watches)) == (watches, 1)
        for follower in followers:
            follower.cancel()
        await asyncio.wait(followers)
    return seconds


def run(pods=100_000, watches=1000):
    objects = [_pod(number) for number in range(watches)]
    with tempfile.TemporaryDirectory() as folder:
        recording = Path(folder, "pods.json")
        recording.write_text(json.dumps({"items": objects}))
        with replay.serving(recording) as url:
            pages = asyncio.run(first_page(url, FEW_PODS, pods))
    with FakeApiServer() as server:
        server.objects.seed(*objects)
        measures = [lambda count=count: one_event(server, objects, count) for count in (1, watches)]
        events = asyncio.run(_medians(*measures))
    rows = {
        f"A cached list with `limit=1`, of {FEW_PODS:,} and of {pods:,} pods": pages,
        f"One event, with 1 and with {watches:,} served watches on one pod each": events,
    }
    table(
        ["CPU", "Few", "Many", "Ratio"],
        [
            [name, duration(few), duration(many), f"{many / few:.2f}x"]
            for name, (few, many) in rows.items()
        ],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=int, default=100_000)
    parser.add_argument("--watches", type=int, default=1000)
    run(**vars(parser.parse_args()))

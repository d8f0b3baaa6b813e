"""Requests and time to find a resource among many CRDs, on a real apiserver.

python -m benchmarks.discovery [--crds 1423] [--groups 186] [--rounds 3]
"""

import argparse
import asyncio
import collections
import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import msgspec
from aiolimiter import AsyncLimiter
from kubernetes_asyncio import client
from kubernetes_asyncio.dynamic import DynamicClient

import kcache
from kcache.discovery import disk
from kcache.discovery.catalog import LIFETIME
from kcache.testing import ControlPlane
from tests.discovery.crds import definition

KIND = "Kind7"


class Stock(client.ApiClient):
    """The stock client, counting its requests, perhaps behind a limiter."""

    def __init__(self, configuration, limiter=None):
        super().__init__(configuration)
        self.limiter = limiter or contextlib.nullcontext()
        self.statuses = collections.Counter()

    async def request(self, *arguments, **options):
        async with self.limiter:
            response = await super().request(*arguments, **options)
        self.statuses[response.status] += 1
        return response


def statuses(api):
    if isinstance(api, Stock):
        return api.statuses.copy()
    return collections.Counter(api.statistics().requests.by_method.get("GET", {}))


async def install(plane, crds, groups):
    async with kcache.ApiClient(plane.configuration, discovery_cache=None) as api:
        create = client.ApiextensionsV1Api(api).create_custom_resource_definition
        for number in range(crds):
            await create(definition(f"group{number % groups}.example.com", f"Kind{number}"))
        async with asyncio.timeout(900):
            while len(await api.discovery.resources(category="managed")) < crds:
                await asyncio.sleep(1)
                await api.discovery.refresh()
            # The stock client's list of groups, and the ETag, settle a little later.
            while True:
                before = statuses(api)[200]
                await asyncio.sleep(10)
                await api.discovery.refresh()
                if statuses(api)[200] == before:
                    return


def expire(folder):
    for file in folder.glob("discovery-*.json"):
        saved = disk.load(file)
        for root in saved.roots.values():
            root.checked -= LIFETIME
        disk.save(file, msgspec.json.encode(saved))


async def timed(api, work):
    before, began = statuses(api), time.perf_counter()
    await work
    return dict(statuses(api) - before), time.perf_counter() - began


async def with_resolve(plane, folder):
    async def misspell(api, count):
        for number in range(count):
            with contextlib.suppress(kcache.UnknownResourceError):
                await api.discovery.resolve(f"Kidn{number}")

    for stage in ("cold", "warm", "expired"):
        if stage == "expired":
            expire(folder)
        async with kcache.ApiClient(plane.configuration, discovery_cache=folder) as api:
            yield stage, await timed(api, api.discovery.resolve(KIND))
            if stage == "expired":
                yield "1 misspelling", await timed(api, misspell(api, 1))
                yield "100 misspellings", await timed(api, misspell(api, 100))


async def with_dynamic_client(make_api, folder):
    async def find(api):
        nonlocal dynamic
        dynamic = await DynamicClient(api, cache_file=str(folder / "dynamic.json"))
        await dynamic.resources.get(kind=KIND)

    dynamic = None
    for stage in ("cold", "warm"):
        async with make_api() as api:
            yield stage, await timed(api, find(api))
            if stage == "warm":
                yield "1 misspelling", await timed(api, dynamic.resources.search(kind="Kidn"))


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--crds", type=int, default=1423)
    parser.add_argument("--groups", type=int, default=186)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    async with ControlPlane() as plane:
        await install(plane, options.crds, options.groups)
        configuration = plane.configuration
        limited = "DynamicClient, stock, 5 a second, burst 10"
        contenders = {
            "api.discovery.resolve": lambda folder: with_resolve(plane, folder),
            "DynamicClient, kcache": lambda folder: with_dynamic_client(
                lambda: kcache.ApiClient(configuration, discovery_cache=folder), folder
            ),
            "DynamicClient, stock": lambda folder: with_dynamic_client(
                lambda: Stock(configuration), folder
            ),
            limited: lambda folder: with_dynamic_client(
                lambda: Stock(configuration, AsyncLimiter(10, 2)), folder
            ),
        }
        results = collections.defaultdict(list)
        for number in range(options.rounds):
            for name, run in contenders.items():
                if name == limited and number:  # The limiter alone sets its time.
                    continue
                with tempfile.TemporaryDirectory() as folder:
                    async for stage, result in run(Path(folder)):
                        results[name, stage].append(result)

    print(f"Finding a kind among {options.crds} CRDs in {options.groups} groups")
    print(f"{'':62}{'seconds':>8}  requests by status")
    for (name, stage), runs in results.items():
        seconds = statistics.median(seconds for _, seconds in runs)
        counts = " or ".join(dict.fromkeys(str(counts or "none") for counts, _ in runs))
        print(f"{name:44}{stage:18}{seconds:8.3f}  {counts}")


if __name__ == "__main__":
    asyncio.run(main())

"""What a batch of Jobs does to etcd, and to the same client's other calls, on a real apiserver.

python -m benchmarks.budgets [--jobs 2000] [--writes-per-second 100]
"""

import argparse
import asyncio
import contextlib
import itertools
import re
import statistics
import time
import uuid

import aiohttp
from aiolimiter import AsyncLimiter
from kubernetes_asyncio import client

import kcache
from examples.batch_jobs import make_job
from kcache.testing import ControlPlane

# The rate is the same for any number.
FIXED_RATE_JOBS = 60


async def etcd_puts(plane, session):
    async with session.get(f"{plane.etcd_url}/metrics") as response:
        total = re.search(r"^etcd_mvcc_put_total (\S+)", await response.text(), re.MULTILINE)
    return float(total[1]), time.perf_counter()


async def measure(plane, api, jobs, guard=None):
    guard, prefix = guard or contextlib.nullcontext(), uuid.uuid4().hex[:8]

    async def create(number):
        async with guard:
            job = make_job(f"{prefix}-{number}")
            await client.BatchV1Api(api).create_namespaced_job("default", job)

    async def other_write():
        await asyncio.sleep(0.5)
        began = time.perf_counter()
        async with guard:
            body = {"metadata": {"name": prefix}}
            await client.CoreV1Api(api).create_namespaced_config_map("default", body)
        return time.perf_counter() - began

    async with api, aiohttp.ClientSession() as session:
        samples = [await etcd_puts(plane, session)]
        batch = asyncio.gather(*map(create, range(jobs)))
        other = asyncio.create_task(other_write())
        while not batch.done():
            await asyncio.wait([batch], timeout=1)
            samples.append(await etcd_puts(plane, session))
        await batch
        waited = await other
    # The first second holds the burst, and the last is not whole.
    rates = [(b[0] - a[0]) / (b[1] - a[1]) for a, b in itertools.pairwise(samples[1:-1])]
    return jobs, samples[-1][1] - samples[0][1], rates or [float("nan")], waited


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2000)
    parser.add_argument("--writes-per-second", type=float, default=100)
    options = parser.parse_args()
    budget = kcache.WriteBudget(client.V1Job, writes_per_second=options.writes_per_second)
    async with ControlPlane() as plane:
        configuration = plane.configuration
        await measure(plane, client.ApiClient(configuration), 100)  # Warms the server up.
        budgeted = kcache.ApiClient(configuration, write_budgets=[budget], discovery_cache=None)
        rows = {
            "kcache, with the budget": await measure(plane, budgeted, options.jobs),
            "stock": await measure(plane, client.ApiClient(configuration), options.jobs),
            "stock, 5 a second, burst 10": await measure(
                plane, client.ApiClient(configuration), FIXED_RATE_JOBS, AsyncLimiter(10, 2)
            ),
        }
    print(
        f"{'':30}{'jobs':>6}{'seconds':>9}{'etcd puts/s':>13}{'at most':>9}{'another write, s':>18}"
    )
    for name, (jobs, seconds, rates, waited) in rows.items():
        puts = f"{statistics.median(rates):13.0f}{max(rates):9.0f}"
        print(f"{name:30}{jobs:6}{seconds:9.1f}{puts}{waited:18.3f}")


if __name__ == "__main__":
    asyncio.run(main())

"""Goodput of a batch of creates on a real apiserver that gives the user four seats.

python -m benchmarks.throttle [--creates 10000] [--rounds 3] [--variants reject queue none]
"""

import argparse
import asyncio
import contextlib
import gc
import statistics
import time
import uuid
from dataclasses import dataclass

from aiolimiter import AsyncLimiter
from kubernetes_asyncio import client

import kcache
from kcache.testing import ControlPlane
from tests.transport.overload import FOUR_SEAT_FLAGS, allow_alice, four_seats

# Hand-tuned: the most that the server takes without refusing, and with a queue also fewer.
CONCURRENCIES = {"reject": (4,), "queue": (8, 14), "none": ()}
WARM_UP_CREATES = 1000
FIXED_RATE = "stock, 5 a second, burst 10"
# 10,000 would take 33 minutes, and the rate is the same.
FIXED_RATE_CREATES = 60


@dataclass
class Result:
    creates: int
    failed: int
    seconds: float
    sent: int
    refused: int

    @property
    def goodput(self):
        return (self.creates - self.failed) / self.seconds


async def submit(api, creates, guard):
    """Start every create at once. Gives the failures and the seconds until the last has ended."""
    v1, prefix = client.CoreV1Api(api), uuid.uuid4().hex[:8]

    async def create(number):
        body = {"metadata": {"name": f"{prefix}-{number}"}, "data": {"key": "value"}}
        try:
            async with guard:
                await v1.create_namespaced_config_map("default", body)
        except client.ApiException as error:
            if error.status != 429:
                raise
            return 1
        return 0

    gc.collect()
    began = time.perf_counter()
    failed = sum(await asyncio.gather(*map(create, range(creates))))
    return failed, time.perf_counter() - began


async def run_stock(plane, creates, guard=None):
    async with client.ApiClient(plane.configuration_for("alice")) as api:
        failed, seconds = await submit(api, creates, guard or contextlib.nullcontext())
    return Result(creates, failed, seconds, creates, failed)


async def run_kcache(plane, creates):
    async with kcache.ApiClient(plane.configuration_for("alice"), discovery_cache=None) as api:
        failed, seconds = await submit(api, creates, contextlib.nullcontext())
        posts = api.statistics().requests.by_method["POST"]
    return Result(creates, failed, seconds, sum(posts.values()), posts.get(429, 0))


async def measure(plane, variant, creates, rounds):
    async def limited(run):
        # A new priority level each time, since a level remembers how high Retry-After has grown.
        async with contextlib.nullcontext() if variant == "none" else four_seats(plane, variant):
            return await run()

    async def tuned(concurrency):
        return await run_stock(plane, creates, asyncio.Semaphore(concurrency))

    await run_stock(plane, WARM_UP_CREATES)  # Warms the server up.
    contenders = {
        "kcache": lambda: run_kcache(plane, creates),
        "stock, all at once": lambda: run_stock(plane, creates),
    }
    for each in CONCURRENCIES[variant]:
        contenders[f"stock, {each} at a time"] = lambda each=each: tuned(each)
    results = {name: [] for name in contenders}
    for number in range(rounds):
        # The order alternates, as the server slows down while it fills.
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            results[name].append(await limited(contenders[name]))
    results[FIXED_RATE] = [
        await limited(lambda: run_stock(plane, FIXED_RATE_CREATES, AsyncLimiter(10, 2)))
    ]
    return results


def report(variant, results):
    print(f"\n{variant:30}{'creates':>8}{'failed':>9}{'refused':>9}{'goodput/s':>11}  each round")
    for name, runs in results.items():
        failed = sum(run.failed for run in runs) / sum(run.creates for run in runs)
        refused = sum(run.refused for run in runs) / sum(run.sent for run in runs)
        print(
            f"{name:30}{runs[0].creates:8}{failed:9.1%}{refused:9.1%}"
            f"{statistics.median(run.goodput for run in runs):11.0f}  "
            + " ".join(f"{run.goodput:.0f}" for run in runs)
        )
    ours = results["kcache"]
    stock = [runs for name, runs in results.items() if name not in ("kcache", FIXED_RATE)]
    ratios = [run.goodput / max(runs[n].goodput for runs in stock) for n, run in enumerate(ours)]
    print(
        f"kcache has {statistics.median(ratios):.0%} of the goodput of each round's best stock run"
        f" ({min(ratios):.0%} to {max(ratios):.0%}).",
        flush=True,
    )


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--creates", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--variants", nargs="+", choices=CONCURRENCIES, default=[*CONCURRENCIES])
    options = parser.parse_args()
    for variant in options.variants:
        flags = () if variant == "none" else FOUR_SEAT_FLAGS
        async with ControlPlane(apiserver_flags=flags) as plane:
            await allow_alice(plane)
            report(variant, await measure(plane, variant, options.creates, options.rounds))


if __name__ == "__main__":
    asyncio.run(main())

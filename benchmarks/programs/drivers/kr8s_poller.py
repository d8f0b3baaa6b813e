"""A poller on kr8s, which refreshes each pod every second until it has ended."""

import asyncio

from harness import NAMES, NAMESPACE, begin, finish
from kr8s.asyncio.objects import Pod


async def follow(name):
    pod = await Pod.get(name, namespace=NAMESPACE)
    while pod.status.phase in ("Pending", "Running"):
        await asyncio.sleep(1)
        await pod.refresh()
    return name, pod.status.phase


async def main():
    return dict(await asyncio.gather(*map(follow, NAMES)))


begin()
finish(asyncio.run(main()))

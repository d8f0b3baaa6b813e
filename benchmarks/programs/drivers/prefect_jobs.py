"""Prefect's KubernetesJob, which makes a client for each call, all in one event loop."""

import asyncio

from harness import NAMES, NAMESPACE, begin, finish, job
from prefect_kubernetes.credentials import KubernetesCredentials
from prefect_kubernetes.jobs import KubernetesJob


async def run(name):
    block = KubernetesJob(
        v1_job=job(name),
        namespace=NAMESPACE,
        credentials=KubernetesCredentials(),
        interval_seconds=1,
        delete_after_completion=False,
    )
    running = await block.atrigger()
    try:
        await running.await_for_completion()
    except RuntimeError as error:
        return name, str(error)
    return name, running.pod_logs


async def main():
    return dict(await asyncio.gather(*map(run, NAMES)))


begin()
finish(asyncio.run(main()))

"""A kopf operator whose timer for each ConfigMap reads a pod with the official client."""

import asyncio

import kopf
from harness import CONTAINERS, NAMES, NAMESPACE, begin, finish
from kubernetes import client, config

config.load_kube_config()
v1, outcomes = client.CoreV1Api(), {}


@kopf.on.startup()
def configure(settings, **_):
    settings.scanning.disabled = True  # It has rights only in its namespace.


@kopf.timer("configmaps", labels={"task": kopf.PRESENT}, interval=1)
def check(name, **_):
    phase = v1.read_namespaced_pod(name, NAMESPACE).status.phase
    if phase in ("Succeeded", "Failed"):
        outcomes[name] = phase


async def main():
    stop = asyncio.Event()
    running = asyncio.create_task(
        kopf.operator(namespaces=[NAMESPACE], standalone=True, stop_flag=stop)
    )
    while len(outcomes) < len(NAMES) and not running.done():  # noqa: ASYNC110
        await asyncio.sleep(0.2)
    stop.set()
    await running


begin()
for task in NAMES:
    metadata = {"name": task, "labels": {"task": task}}
    v1.create_namespaced_pod(NAMESPACE, {"metadata": metadata, "spec": {"containers": CONTAINERS}})
    v1.create_namespaced_config_map(NAMESPACE, {"metadata": metadata})
asyncio.run(main())
finish(outcomes)

"""Airflow's synchronous PodManager, called as KubernetesPodOperator does, a thread for each pod."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from airflow.providers.cncf.kubernetes.kube_client import get_kube_client
from airflow.providers.cncf.kubernetes.utils.pod_manager import PodManager
from harness import CONTAINERS, NAMES, NAMESPACE, LoggedEvents, begin, finish
from kubernetes import client

events = LoggedEvents()


async def await_start(manager, pod):
    logging_events = asyncio.create_task(manager.watch_pod_events(pod, 5))
    await manager.await_pod_start(pod)
    logging_events.cancel()


def run(name):
    manager = PodManager(get_kube_client(in_cluster=False))
    manager._log = events.logger_for(name)
    pod = manager.create_pod(
        client.V1Pod(
            metadata=client.V1ObjectMeta(name=name, namespace=NAMESPACE),
            spec=client.V1PodSpec(containers=[client.V1Container(**each) for each in CONTAINERS]),
        )
    )
    asyncio.run(await_start(manager, pod))
    phase = manager.await_pod_completion(pod).status.phase
    manager.delete_pod(pod)
    return name, [phase, *events.by_pod[name]]


begin()
with ThreadPoolExecutor(len(NAMES)) as pool:
    finish(dict(pool.map(run, NAMES)))

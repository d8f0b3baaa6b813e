"""Airflow's triggerer: one KubernetesPodTrigger for each pod, all in one event loop."""

import asyncio
import json
import os
from datetime import UTC, datetime
from pathlib import Path

from airflow.providers.cncf.kubernetes.triggers.pod import KubernetesPodTrigger
from harness import NAMES, NAMESPACE, LoggedEvents, begin, finish

KUBECONFIG = json.loads(Path(os.environ["KUBECONFIG"]).read_text())
events = LoggedEvents()


async def follow(name):
    trigger = KubernetesPodTrigger(
        name, NAMESPACE, datetime.now(UTC), "base", config_dict=KUBECONFIG, in_cluster=False
    )
    trigger.pod_manager._log = events.logger_for(name)
    (event,) = [event async for event in trigger.run()]
    await trigger.cleanup()
    return name, [event.payload["status"], *events.by_pod[name]]


async def main():
    return dict(await asyncio.gather(*map(follow, NAMES)))


begin()
finish(asyncio.run(main()))

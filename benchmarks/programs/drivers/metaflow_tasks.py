"""Metaflow's RunningJob, polled as its `wait` does, a process for each task."""

import multiprocessing
import time

from harness import NAMES, NAMESPACE, begin, finish, job
from metaflow.plugins.kubernetes.kubernetes_client import KubernetesClient
from metaflow.plugins.kubernetes.kubernetes_job import RunningJob


def run(name):
    created = client.get().BatchV1Api().create_namespaced_job(NAMESPACE, job(name))
    running = RunningJob(client, name, created.metadata.uid, NAMESPACE)
    while running.is_waiting or running.is_running:
        time.sleep(1)
    return name, [running.has_failed, *running.reason]


client = KubernetesClient()
begin()
with multiprocessing.get_context("fork").Pool(len(NAMES), maxtasksperchild=1) as pool:
    outcomes = dict(pool.map(run, NAMES, chunksize=1))
finish(outcomes)

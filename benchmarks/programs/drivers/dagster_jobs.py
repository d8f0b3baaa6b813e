"""Dagster's client, which polls `read_namespaced_job_status`, a thread for each Job."""

from concurrent.futures import ThreadPoolExecutor

import kubernetes
from dagster_k8s.client import DagsterK8sError, DagsterKubernetesClient
from harness import NAMES, NAMESPACE, begin, finish, job


def run(name):
    client = DagsterKubernetesClient.production_client()
    client.batch_api.create_namespaced_job(NAMESPACE, job(name))
    try:
        client.wait_for_job_success(name, NAMESPACE, wait_time_between_attempts=1)
    except DagsterK8sError as error:
        return name, str(error).partition(" with status")[0]
    return name, "succeeded"


kubernetes.config.load_kube_config()
begin()
with ThreadPoolExecutor(len(NAMES)) as pool:
    finish(dict(pool.map(run, NAMES)))

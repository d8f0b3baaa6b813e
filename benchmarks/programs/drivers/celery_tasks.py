"""A Celery worker with a new child for each task. A task looks at the pods a few times."""

import multiprocessing
import os
import time

from celery import Celery
from harness import CONTAINERS, NAMES, NAMESPACE, begin, finish
from kubernetes import client, config

for folder in ("queue", "results"):
    os.mkdir(folder)
app = Celery(broker="filesystem://", backend=f"file://{os.getcwd()}/results")
app.conf.broker_transport_options = {
    "data_folder_in": "queue",
    "data_folder_out": "queue",
    "polling_interval": 0.05,
}
app.conf.worker_prefetch_multiplier = 0


@app.task(name="look")
def look(name):
    v1 = client.CoreV1Api()
    for _ in range(12):
        image = v1.read_namespaced_pod(name, NAMESPACE).spec.containers[0].image
        time.sleep(0.05)
    return image


config.load_kube_config()
for pod in NAMES[:3]:
    body = {"metadata": {"name": pod}, "spec": {"containers": CONTAINERS}}
    client.CoreV1Api().create_namespaced_pod(NAMESPACE, body)
flags = [
    "--quiet",
    "worker",
    "--concurrency=2",
    "--max-tasks-per-child=1",
    "--without-gossip",
    "--without-mingle",
]
worker = multiprocessing.get_context("fork").Process(target=app.worker_main, args=[flags])
begin()
worker.start()
results = {name: look.delay(NAMES[number % 3]) for number, name in enumerate(NAMES)}
outcomes = {name: result.get(timeout=300) for name, result in results.items()}
worker.terminate()
worker.join()
finish(outcomes)

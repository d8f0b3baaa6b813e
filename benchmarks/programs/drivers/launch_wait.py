"""The pattern of SkyPilot's wait for a launch: each second, a list by label and a get of each."""

import time

from harness import CONTAINERS, NAMES, NAMESPACE, begin, finish
from kubernetes import client, config

config.load_kube_config()
v1 = client.CoreV1Api()
begin()
for name in NAMES:
    metadata = {"name": name, "labels": {"skypilot-cluster": "a"}}
    v1.create_namespaced_pod(NAMESPACE, {"metadata": metadata, "spec": {"containers": CONTAINERS}})
phases = {"": "Pending"}
while "Pending" in phases.values():
    time.sleep(1)
    found = v1.list_namespaced_pod(NAMESPACE, label_selector="skypilot-cluster=a").items
    names = [pod.metadata.name for pod in found]
    phases = {name: v1.read_namespaced_pod(name, NAMESPACE).status.phase for name in names}
finish(phases)

"""`helm upgrade --install` of helm's own sample chart, with other values each time."""

import json
import subprocess

from harness import NAMES, NAMESPACE, begin, finish


def upgrade(replicas):
    values = f"--set=replicaCount={replicas},ingress.enabled=true"
    command = ["helm", "upgrade", "--install", "web", "./web", values, "-n", NAMESPACE, "-o=json"]
    release = json.loads(subprocess.check_output(command))
    return [release["version"], release["info"]["status"]]


subprocess.check_output(["helm", "create", "web"])
begin()
finish({name: upgrade(replicas) for replicas, name in enumerate(NAMES, 1)})

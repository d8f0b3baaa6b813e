"""A poller on lightkube, which gets each pod every second until it has ended."""

import time
from concurrent.futures import ThreadPoolExecutor

from harness import NAMES, NAMESPACE, begin, finish
from lightkube import Client
from lightkube.resources.core_v1 import Pod


def follow(name):
    while (phase := client.get(Pod, name).status.phase) in ("Pending", "Running"):
        time.sleep(1)
    return name, phase


client = Client(namespace=NAMESPACE)
begin()
with ThreadPoolExecutor(len(NAMES)) as pool:
    finish(dict(pool.map(follow, NAMES)))

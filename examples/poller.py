"""Polls the namespaces with the official client, and knows nothing of kcache.

KCACHE=auto KCACHE_REPORT=1 python examples/poller.py
"""

import time

from kubernetes import client, config

config.load_config()
for _ in range(100):
    namespaces = client.CoreV1Api().list_namespace()
    time.sleep(0.02)
print("namespaces:", *(each.metadata.name for each in namespaces.items))

"""The pattern of kiwigrid's k8s-sidecar, which watches dashboards from scratch every 60 s.

An hour's 60 renewals are made 1 s apart, so the cache's upkeep is only that of a minute.
`tests/engine/test_cost.py` has the whole hour, in simulated time.
"""

import random

from harness import NAMES, NAMESPACE, begin, finish
from kubernetes import client, config, watch

config.load_kube_config()
v1 = client.CoreV1Api()
for name in NAMES:
    metadata = {"name": name, "labels": {"grafana_dashboard": "1"}}
    data = {"dashboard.json": random.Random(name).randbytes(40_000).hex()}
    v1.create_namespaced_config_map(NAMESPACE, {"metadata": metadata, "data": data})
begin()
seen = dict.fromkeys(NAMES, 0)
for _ in range(60):
    options = {"label_selector": "grafana_dashboard", "timeout_seconds": 1}
    for event in watch.Watch().stream(v1.list_namespaced_config_map, NAMESPACE, **options):
        seen[event["object"].metadata.name] += 1
finish(seen)

"""Sets the scene for a drain over HTTP, so that one test serves the fake and the real server.

No controller or kubelet runs: a test writes statuses itself. A pod has no grace period unless
given one, and so is gone as soon as it is evicted.
"""

import asyncio
import contextlib
import re
from datetime import UTC, datetime, timedelta

import pytest
from kubernetes_asyncio.client import ApiException

from kcache.drain import Drainer, DrainError
from tests.population import send
from tests.support import MERGE, pod, until

ATTACHMENTS = "/apis/storage.k8s.io/v1/volumeattachments"
DRIVER = "disk.example.com"

fake_only = pytest.mark.parametrize("cluster", ["fake"], indirect=True)


def ago(seconds):
    return f"{datetime.now(UTC) - timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%SZ}"


def owner(kind="ReplicaSet", name="web", uid=None):
    reference = {"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": uid or f"uid-{name}"}
    return reference | {"controller": True}


def short(keys):
    return [key.partition("/")[2] for key in keys]


def codes(reasons):
    return dict(zip(short(reasons), (reason.code for reason in reasons.values()), strict=True))


class Drain:
    """A drain under way, and its events so far."""

    def __init__(self, drainer, node):
        self.events = []
        self.task = asyncio.create_task(drainer.drain(node, on_event=self.events.append))

    def __await__(self):
        return self.task.__await__()

    def pods(self, event_type):
        return short(e.pod for e in self.events if e.type == event_type and e.pod)

    def reason(self, name):
        """The latest that was given for a pod's wait."""
        reasons = [e.reason for e in self.events if e.reason and e.pod.endswith(f"/{name}")]
        return reasons[-1] if reasons else None

    async def until(self, condition):
        await until(lambda: condition() or self.task.done())
        if self.task.done():
            assert condition(), f"the drain ended first, with {self.task.result()}"

    async def seen(self, event_type, *names):
        await self.until(lambda: set(names) <= set(self.pods(event_type)))

    async def blocked(self, name, code):
        await self.until(lambda: self.reason(name) and self.reason(name).code == code)

    async def fails(self, code):
        with pytest.raises(DrainError) as caught:
            await self.task
        assert caught.value.code == code, str(caught.value)
        return caught.value

    async def cancel(self):
        self.task.cancel()
        with contextlib.suppress(asyncio.CancelledError, DrainError):
            await self.task


class Scene:
    def __init__(self, api, admin, namespace):
        self.api = api
        self.admin = admin
        self.namespace = namespace
        self.node, self.other_node = f"{namespace}-a", f"{namespace}-b"
        self.pods = f"/api/v1/namespaces/{namespace}/pods"
        self.budgets = f"/apis/policy/v1/namespaces/{namespace}/poddisruptionbudgets"
        self.replica_sets = f"/apis/apps/v1/namespaces/{namespace}/replicasets"
        self.claims = f"/api/v1/namespaces/{namespace}/persistentvolumeclaims"
        self.evictions = {}
        """How many the drains have sent, by status."""
        self._drains = []

    async def __aenter__(self):
        for name in (self.node, self.other_node):
            await self.create("/api/v1/nodes", {"metadata": {"name": name}})
        return self

    async def __aexit__(self, *_):
        for drain in self._drains:
            await drain.cancel()

    def start(self, node=None, *, api=None, **options):
        self._drains.append(Drain(Drainer(api or self.api, **options), node or self.node))
        return self._drains[-1]

    async def settle(self):
        """Wait until the drains have seen every change, and have had every answer."""

        def is_asking():
            return any(re.search("remove pod|webhooks", t.get_name()) for t in asyncio.all_tasks())

        for _ in range(3):
            await self.api.wait_caught_up()
            await until(lambda: not is_asking())

    async def create(self, path, body):
        return await send(self.admin, "POST", path, body)

    async def get(self, path):
        return await send(self.admin, "GET", path)

    async def patch(self, path, body):
        return await send(self.admin, "PATCH", path, body, MERGE)

    async def delete(self, path):
        return await send(self.admin, "DELETE", path, {"gracePeriodSeconds": 0})

    async def remaining(self):
        return [each["metadata"]["name"] for each in (await self.get(self.pods))["items"]]

    async def is_cordoned(self):
        return (await self.get(f"/api/v1/nodes/{self.node}"))["spec"].get("unschedulable", False)

    async def annotations(self, node=None):
        return (await self.get(f"/api/v1/nodes/{node or self.node}"))["metadata"].get(
            "annotations", {}
        )

    async def replica_set(self, app="web", *, replicas):
        """The owner of that app's pods. No controller runs, so it makes none."""
        labels, containers = {"app": app}, [{"name": "main", "image": "none"}]
        template = {"metadata": {"labels": labels}, "spec": {"containers": containers}}
        spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}
        return await self.create(self.replica_sets, {"metadata": {"name": app}, "spec": spec})

    async def set_node_status(self, node=None, **status):
        await self.patch(f"/api/v1/nodes/{node or self.node}/status", {"status": status})

    async def pod(self, name, *, app="web", phase="Running", ready=True, claims=(), **changes):
        """`changes` are fields of its spec, or `metadata`."""
        metadata = {"name": name, "labels": {"app": app}, "ownerReferences": [owner(name=app)]}
        metadata |= changes.pop("metadata", {})
        spec = {
            "nodeName": self.node,
            "terminationGracePeriodSeconds": 0,
            "containers": [{"name": "main", "image": "registry.example/main"}],
            "volumes": [{"name": c, "persistentVolumeClaim": {"claimName": c}} for c in claims],
        }
        created = await self.create(self.pods, {"metadata": metadata, "spec": spec | changes})
        await self.set_pod_status(name, phase=phase, ready=ready)
        return created

    async def set_pod_status(self, name, *, phase="Running", ready=True):
        status = {"phase": phase, "conditions": [{"type": "Ready", "status": str(ready)}]}
        try:
            await self.patch(f"{self.pods}/{name}/status", {"status": status})
        except ApiException as error:
            if error.status not in (404, 409) or not self._drains:  # A drain may have been quicker.
                raise

    async def priority(self, value):
        """The fields that give a pod this priority."""
        name = f"{self.namespace}-{value}"
        body = {"metadata": {"name": name}, "value": value}
        await self.create("/apis/scheduling.k8s.io/v1/priorityclasses", body)
        fields = {"priorityClassName": name, "priority": value}

        async def is_admitted():  # Admission learns of the class a moment later.
            with contextlib.suppress(ApiException):
                return await self.create(f"{self.pods}?dryRun=All", pod("probe", **fields))

        await until(is_admitted)
        return fields

    async def budget(self, name="web", *, app="web", spec=None, status=True, **counts):
        spec = {"selector": {"matchLabels": {"app": app}}} | (spec or {})
        spec |= {} if "minAvailable" in spec else {"maxUnavailable": spec.get("maxUnavailable", 1)}
        await self.create(self.budgets, {"metadata": {"name": name}, "spec": spec})
        if status:
            await self.set_budget(name, **counts)

    async def set_budget(self, name="web", *, allowed=0, healthy=5, desired=5, expected=9, **more):
        status = {
            "observedGeneration": 1,
            "disruptionsAllowed": allowed,
            "currentHealthy": healthy,
            "desiredHealthy": desired,
            "expectedPods": expected,
            "disruptedPods": None,
        }
        await self.patch(f"{self.budgets}/{name}/status", {"status": status | more})

    def volume_name(self, claim):
        return f"{self.namespace}-{claim}"

    async def volume(self, claim, *, attached=True, **source):
        name = self.volume_name(claim)
        source = source or {"csi": {"driver": DRIVER, "volumeHandle": name}}
        size, modes = {"storage": "1Gi"}, {"accessModes": ["ReadWriteOnce"]}
        spec = {"capacity": size, **modes, **source}
        await self.create("/api/v1/persistentvolumes", {"metadata": {"name": name}, "spec": spec})
        spec = {"volumeName": name, "resources": {"requests": size}, **modes}
        await self.create(self.claims, {"metadata": {"name": claim}, "spec": spec})
        if attached:
            await self.attach(claim, self.node)

    async def attach(self, claim, node, *, done=True):
        name, source = f"{node}-{claim}", {"persistentVolumeName": self.volume_name(claim)}
        spec = {"attacher": DRIVER, "nodeName": node, "source": source}
        await self.create(ATTACHMENTS, {"metadata": {"name": name}, "spec": spec})
        if done:
            await self.finish_attaching(claim, node)

    async def finish_attaching(self, claim, node):
        await self.patch(f"{ATTACHMENTS}/{node}-{claim}/status", {"status": {"attached": True}})

    async def detach(self, claim):
        await self.delete(f"{ATTACHMENTS}/{self.node}-{claim}")

    async def move(self, claim):
        await self.detach(claim)
        await self.attach(claim, self.other_node)

    async def attached(self):
        """The claims whose volumes are on the drained node."""
        names = (each["metadata"]["name"] for each in (await self.get(ATTACHMENTS))["items"])
        return [name.removeprefix(f"{self.node}-") for name in names if name.startswith(self.node)]

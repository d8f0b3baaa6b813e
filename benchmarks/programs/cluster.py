"""Plays the kubelet and the Job controller, so that pods and Jobs run their course."""

import asyncio
import itertools
import json
import re
import time
from collections import defaultdict
from datetime import UTC, datetime

from kubernetes_asyncio import client

from tests.population import in_parallel, send, varied_pod

PENDING_SECONDS = 12
NEIGHBOUR_CHANGES_PER_SECOND = 2
_SUCCESS = "Succeeded", 0, "Completed"
_MERGE = "application/merge-patch+json"


async def prepare(api, namespace, user):
    """A namespace in which `user` may do anything. It has no rights elsewhere."""
    await send(api, "POST", "/api/v1/namespaces", {"metadata": {"name": namespace}})
    binding = {
        "metadata": {"name": user},
        "subjects": [{"kind": "User", "name": user}],
        "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
    }
    path = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}/rolebindings"
    await send(api, "POST", path, binding)


class Simulation:
    """Takes each new pod and Job of a namespace to its end. Every tenth fails."""

    def __init__(self, api, namespace, running_seconds):
        self._running_seconds = running_seconds
        self._api = api
        self._namespace = namespace
        self._core = f"/api/v1/namespaces/{namespace}"
        self._ended = defaultdict(asyncio.Event)
        self._neighbours = {}
        self.start = asyncio.Event()
        """Pods that are made beforehand wait for this, so that each run lasts as long."""

    async def run(self):
        await self.start.wait()
        pods = client.CoreV1Api(self._api).list_namespaced_pod
        jobs = client.BatchV1Api(self._api).list_namespaced_job
        async with asyncio.TaskGroup() as group:
            group.create_task(self._change_neighbours())
            group.create_task(self._for_each(pods, self._run_pod, group))
            group.create_task(self._for_each(jobs, self._run_job, group))

    async def add_neighbours(self, count):
        """Pods of production size, which the program never reads."""

        async def add(number):
            body, status = varied_pod(number, 10, 1)
            body["metadata"] |= {"namespace": self._namespace, "ownerReferences": None}
            await send(self._api, "POST", f"{self._core}/pods", body)
            self._neighbours[name := body["metadata"]["name"]] = None
            await self._set_status(f"{self._core}/pods/{name}", status)

        await in_parallel(count, add)

    async def _change_neighbours(self):
        for turn, name in enumerate(itertools.cycle(self._neighbours)):
            await self._set_status(f"{self._core}/pods/{name}", {"message": f"change {turn}"})
            await asyncio.sleep(1 / NEIGHBOUR_CHANGES_PER_SECOND)

    async def create_pod(self, name, labels=None):
        spec = {"containers": [{"name": "base", "image": "registry.example/task"}]}
        body = {"metadata": {"name": name, "labels": labels}, "spec": spec}
        await send(self._api, "POST", f"{self._core}/pods", body)

    async def _for_each(self, list_objects, run, group):
        seen = set(self._neighbours)
        while True:  # The server ends a watch that falls behind a burst.
            response = await list_objects(
                self._namespace, watch=True, _preload_content=False, _request_timeout=3600
            )
            async with response:
                async for line in response.content:
                    kind, added = (event := json.loads(line))["type"], event["object"]
                    if kind == "ADDED" and added["metadata"]["name"] not in seen:
                        seen.add(added["metadata"]["name"])
                        group.create_task(run(added))

    async def _run_pod(self, pod):
        name = pod["metadata"]["name"]
        container = pod["spec"]["containers"][0]

        async def enter(phase, **state):
            status = {"name": container["name"], "image": container["image"], "imageID": ""}
            status |= {"ready": phase == "Running", "restartCount": 0, "state": state}
            changes = {"phase": phase, "podIP": "10.0.0.1", "containerStatuses": [status]}
            await self._set_status(f"{self._core}/pods/{name}", changes)

        await self._record(pod, "Scheduled")
        await asyncio.sleep(2)
        await self._record(pod, "Pulled")
        await asyncio.sleep(PENDING_SECONDS - 2)
        await enter("Running", running={"startedAt": _now()})
        await asyncio.sleep(self._running_seconds)
        phase, code, reason = ("Failed", 1, "Error") if _fails(name) else _SUCCESS
        await enter(phase, terminated={"exitCode": code, "reason": reason, "finishedAt": _now()})
        self._ended[name].set()

    async def _run_job(self, job):
        name = job["metadata"]["name"]
        path = f"/apis/batch/v1/namespaces/{self._namespace}/jobs/{name}"
        await self.create_pod(name, job["spec"]["template"]["metadata"]["labels"])
        await self._set_status(path, {"active": 1, "startTime": _now()})
        await self._ended[name].wait()
        if _fails(name):
            status, conditions = {"failed": 1}, ["FailureTarget", "Failed"]
        else:
            status = {"succeeded": 1, "completionTime": _now()}
            conditions = ["SuccessCriteriaMet", "Complete"]
        status["conditions"] = [{"type": each, "status": "True"} for each in conditions]
        await self._set_status(path, status | {"active": 0})

    async def _set_status(self, path, status):
        try:
            await send(self._api, "PATCH", f"{path}/status", {"status": status}, _MERGE)
        except client.ApiException as error:
            if error.status != 404:  # The program may have deleted it.
                raise

    async def _record(self, pod, reason):
        name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
        about = {"kind": "Pod", "namespace": self._namespace, "name": name, "uid": uid}
        # Named as the kubelet does, so that a list gives them in the order of their creation.
        event = {"metadata": {"name": f"{name}.{time.time_ns():x}"}, "involvedObject": about}
        event |= {"type": "Normal", "reason": reason, "message": f"{reason} {name}"}
        await send(self._api, "POST", f"{self._core}/events", event | {"lastTimestamp": _now()})


def _fails(name):
    return re.match(r"task-\d*9\b", name) is not None


def _now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

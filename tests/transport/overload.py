"""Makes a real apiserver refuse requests: a priority level of four seats for the user alice."""

import asyncio
import contextlib
import uuid

from kubernetes_asyncio import client

FOUR_SEAT_FLAGS = ("--max-requests-inflight=40", "--max-mutating-requests-inflight=20")
LIMIT_RESPONSES = {
    "reject": {"type": "Reject"},
    "queue": {"type": "Queue", "queuing": {"queues": 1, "handSize": 1, "queueLengthLimit": 10}},
}


async def allow_alice(plane):
    async with client.ApiClient(plane.configuration_for("admin")) as api:
        await client.RbacAuthorizationV1Api(api).create_cluster_role_binding(
            {
                "metadata": {"name": "alice"},
                "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
                "subjects": [{"kind": "User", "name": "alice"}],
            }
        )
    await _until_alice_gets(plane, lambda response: response.status == 200)


@contextlib.asynccontextmanager
async def four_seats(plane, variant):
    """Needs an apiserver that was started with FOUR_SEAT_FLAGS."""
    name = f"tight-{uuid.uuid4().hex[:8]}"
    limited = {"nominalConcurrencyShares": 15, "lendablePercent": 0, "borrowingLimitPercent": 0}
    limited["limitResponse"] = LIMIT_RESPONSES[variant]
    everything = {key: ["*"] for key in ("verbs", "apiGroups", "resources", "namespaces")}
    rule = {
        "subjects": [{"kind": "User", "user": {"name": "alice"}}],
        "resourceRules": [everything | {"clusterScope": True}],
    }
    schema = {"matchingPrecedence": 500, "priorityLevelConfiguration": {"name": name}}
    async with client.ApiClient(plane.configuration_for("admin")) as api:
        flow = client.FlowcontrolApiserverV1Api(api)
        level = await flow.create_priority_level_configuration(
            {"metadata": {"name": name}, "spec": {"type": "Limited", "limited": limited}}
        )
        await flow.create_flow_schema(
            {"metadata": {"name": name}, "spec": schema | {"rules": [rule]}}
        )
        try:
            header = "X-Kubernetes-PF-PriorityLevel-UID"
            await _until_alice_gets(
                plane, lambda reply: reply.headers[header] == level.metadata.uid
            )
            yield
        finally:
            await flow.delete_flow_schema(name)
            await flow.delete_priority_level_configuration(name)


async def _until_alice_gets(plane, is_expected):
    async with client.ApiClient(plane.configuration_for("alice")) as api, asyncio.timeout(60):
        while True:
            response = await client.CoreV1Api(api).read_namespace("default", _preload_content=False)
            await response.read()
            if is_expected(response):
                return
            await asyncio.sleep(0.1)

"""The throttle and the retries against what a real apiserver refuses."""

import asyncio

import pytest
from kubernetes_asyncio import client

import kcache
from kcache.testing import ControlPlane
from tests.transport.overload import FOUR_SEAT_FLAGS, allow_alice, four_seats


@pytest.mark.real
@pytest.mark.since(29, "flowcontrol v1")
async def test_a_batch_gets_through_four_seats():
    async def failures(api, prefix):
        create = client.CoreV1Api(api).create_namespaced_config_map
        calls = (create("default", {"metadata": {"name": f"{prefix}-{n}"}}) for n in range(1000))
        results = await asyncio.gather(*calls, return_exceptions=True)
        return [each for each in results if isinstance(each, Exception)]

    async with ControlPlane(apiserver_flags=FOUR_SEAT_FLAGS) as plane:
        await allow_alice(plane)
        for variant in ("reject", "queue"):
            alice = plane.configuration_for("alice")
            async with four_seats(plane, variant):
                async with kcache.ApiClient(alice) as api:
                    assert await failures(api, variant) == []
                    counts = api.statistics()
                assert counts.throttle.refusals < 250
                assert counts.writes.by_resource["configmaps"].writes == 1000
                async with client.ApiClient(alice) as stock:
                    assert len(await failures(stock, f"stock-{variant}")) > 250


async def test_a_refused_eviction_goes_straight_to_the_caller(cluster, namespace):
    async with kcache.ApiClient(cluster.configuration, cache=None) as api:
        v1 = client.CoreV1Api(api)
        metadata = {"name": "web", "labels": {"app": "web"}}
        spec = {"containers": [{"name": "web", "image": "web"}]}
        await v1.create_namespaced_pod(namespace, {"metadata": metadata, "spec": spec})
        running = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        await v1.patch_namespaced_pod_status("web", namespace, {"status": running})
        budget = {"minAvailable": 1, "selector": {"matchLabels": metadata["labels"]}}
        await client.PolicyV1Api(api).create_namespaced_pod_disruption_budget(
            namespace, {"metadata": metadata, "spec": budget}
        )
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "web"}}
        with pytest.raises(client.ApiException) as refusal:
            await v1.create_namespaced_pod_eviction("web", namespace, eviction)
        counts = api.statistics()
    assert refusal.value.status == 429
    assert (counts.requests.by_method["POST"][429], counts.throttle.cuts) == (1, 0)

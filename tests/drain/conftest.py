import pytest
from kubernetes_asyncio import client

import kcache
from tests.drain.scene import Scene


@pytest.fixture
async def scene(cluster, namespace):
    async with (
        client.ApiClient(cluster.configuration_for("admin")) as admin,
        kcache.ApiClient(cluster.configuration_for("admin"), discovery_cache=None) as api,
        Scene(api, admin, namespace) as scene,
    ):
        yield scene


@pytest.fixture(autouse=True)
def _believe_refusals_sooner(monkeypatch):
    monkeypatch.setattr("kcache.drain.failures._FORBIDDEN_FOR", 0.2)

import aiohttp
import pytest
from kubernetes_asyncio import client

import kcache
from tests.drain.scene import Scene


@pytest.fixture
async def scene(cluster, namespace, monkeypatch):
    async with (
        client.ApiClient(cluster.configuration_for("admin")) as admin,
        kcache.ApiClient(cluster.configuration_for("admin"), discovery_cache=None) as api,
        Scene(api, admin, namespace) as scene,
    ):
        send = aiohttp.ClientSession._request

        async def counting(session, method, url, **options):
            response = await send(session, method, url, **options)
            if str(url).endswith("/eviction") and session is not admin.rest_client.pool_manager:
                scene.evictions[response.status] = scene.evictions.get(response.status, 0) + 1
            return response

        monkeypatch.setattr(aiohttp.ClientSession, "_request", counting)
        yield scene


@pytest.fixture(autouse=True)
def _believe_refusals_sooner(monkeypatch):
    monkeypatch.setattr("kcache.drain.failures._FORBIDDEN_FOR", 0.2)

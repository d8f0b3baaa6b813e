import pytest

import kcache


@pytest.fixture
async def api(cluster):
    async with kcache.ApiClient(cluster.configuration, discovery_cache=None) as api:
        yield api

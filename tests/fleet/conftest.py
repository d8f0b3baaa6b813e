import contextlib

import pytest

from kcache.fleet import Fleet
from kcache.testing import FakeApiServer
from tests.controller.support import manifest


@pytest.fixture
def servers():
    """Two clusters, each with a ConfigMap named `shared` and one named after itself."""
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(FakeApiServer()) for name in ("eu", "us")}
        for name, server in servers.items():
            server.objects.seed(manifest(name), manifest("shared"))
        yield servers


@pytest.fixture
async def fleet(servers):
    # With this timeout, a cluster that hangs counts as healthy for as long as a test lasts.
    async with Fleet(probe_period=0.02, probe_timeout=300, discovery_cache=None) as fleet:
        for name, server in servers.items():
            await fleet.join(name, server.configuration)
        yield fleet

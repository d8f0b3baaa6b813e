import pytest

from kcache.testing import FakeApiServer


@pytest.fixture
def fake():
    with FakeApiServer(bookmark_interval=0.5) as server:
        server.simulate(parts=[])
        yield server

import pytest

from kcache.testing import FakeApiServer
from kcache.util.backoff import Backoff


@pytest.fixture(autouse=True)
def _quick_reconnects(monkeypatch):
    """Or the caches would spend much of a short run waiting."""
    monkeypatch.setattr("kcache.informers.failures.RECONNECT", Backoff(0.05, 0.4))
    monkeypatch.setattr("kcache.engine.watches.SECONDS_ON_SERVER", 0.05)


@pytest.fixture
def fake():
    with FakeApiServer(bookmark_interval=0.5) as server:
        server.simulate(parts=[])
        yield server

from types import SimpleNamespace

import pytest

from tests.transport.simulation import now


@pytest.fixture
def virtual_time(monkeypatch):
    """Make the cache age by the event loop's clock."""
    clock = SimpleNamespace(time=lambda: 1_000_000 + now())
    for module in ("catalog", "fetching"):
        monkeypatch.setattr(f"kcache.discovery.{module}.time", clock)

import pytest

from tests.clients.support import Library


@pytest.fixture
def library():
    return Library("kubernetes_asyncio")

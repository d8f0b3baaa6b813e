import pytest

from tests.adapters.support import Library


@pytest.fixture
def library():
    return Library("kubernetes_asyncio")

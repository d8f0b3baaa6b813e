import pytest

from tests.clients.support import ASYNC_PACKAGES, Library


@pytest.fixture(params=ASYNC_PACKAGES)
def library(request):
    return Library(request.param)


@pytest.fixture
def cluster(fake_apiserver):
    """These tests are about aiohttp, so the real server would add nothing."""
    return fake_apiserver

import pytest

from tests.clients.models.libraries import NAMES, Library


@pytest.fixture(params=NAMES)
def library(request):
    return Library(request.param)

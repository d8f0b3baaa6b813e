import pytest

from tests.conformance.wire import Wire


@pytest.fixture
def wire(fake_apiserver):
    return Wire(fake_apiserver.configuration, "default")

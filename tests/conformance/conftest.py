"""Every test here runs against the fake and the real apiserver, with the same assertions."""

import uuid

import pytest

from tests.conformance.samples import definition, make
from tests.conformance.wire import Wire, eventually

DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


@pytest.fixture
def unique():
    """A name that no other test on a shared cluster uses."""
    return f"t{uuid.uuid4().hex[:10]}"


@pytest.fixture
def api(cluster, unique):
    wire = Wire(cluster.configuration, unique)
    assert wire.post("/api/v1/namespaces", make("v1", "Namespace", unique)).ok
    return wire


@pytest.fixture
def both(control_plane, fake_apiserver, unique):
    """The fake and the real server at once, for tests whose expected value is the real one's."""
    wires = [Wire(each.configuration, unique) for each in (fake_apiserver, control_plane)]
    for wire in wires:
        assert wire.post("/api/v1/namespaces", make("v1", "Namespace", unique)).ok
    return wires


class Widgets:
    """Defines a custom resource in a group of the test's own."""

    def __init__(self, api, unique):
        self.api = api
        self.group = f"{unique}.example.com"
        self.definition = f"{DEFINITIONS}/widgets.{self.group}"

    def define(self, body=None, **options):
        body = body or definition(self.group, **options)
        assert self.api.post(DEFINITIONS, body).ok
        scope = f"/namespaces/{self.api.namespace}" if body["spec"]["scope"] == "Namespaced" else ""
        self.path = f"/apis/{self.group}/v1{scope}/widgets"
        # A real server takes a moment to serve a definition, and another to be able to watch it.
        eventually(lambda: self.api.get(self.path).status == 200)
        eventually(self._can_watch)
        return self.path

    def make(self, name="a", **fields):
        return make(f"{self.group}/v1", "Widget", name, **fields)

    def _can_watch(self):
        with self.api.open("GET", self.path, watch="true", resourceVersion="0") as response:
            return response.status == 200


@pytest.fixture
def widgets(api, unique):
    widgets = Widgets(api, unique)
    yield widgets
    api.delete(widgets.definition)

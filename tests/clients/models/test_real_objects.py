"""Lazy models against stock ones, for all that a real server holds."""

import copy
import json
import pickle
import subprocess
from pathlib import Path

import pytest

from kcache.objects.resources import Resource
from kcache.testing import ControlPlane
from tests.clients.models.libraries import pack

pytestmark = pytest.mark.real

MANIFESTS = Path(__file__).with_name("manifests.yaml")
# They add objects and statuses that no manifest has.
CONTROLLERS = ["deployment", "replicaset", "statefulset", "daemonset", "job", "disruption"]
CONTROLLERS += ["endpoint", "endpointslice", "serviceaccount", "resourcequota"]


@pytest.fixture(scope="module")
def lists():
    """Each resource, in each of its versions, with the server's list of it."""
    with ControlPlane(controllers=CONTROLLERS) as plane:

        def kubectl(*arguments):
            folder = plane.kubeconfig.parent
            options = [f"--kubeconfig={plane.kubeconfig}", f"--cache-dir={folder}", "-n=varied"]
            return subprocess.check_output([plane.kubectl, *options, *arguments])

        def get(path):
            return json.loads(kubectl("get", "--raw", path))

        kubectl("apply", "-f", MANIFESTS)
        for owner in ("deployment/web", "statefulset/database"):
            kubectl("wait", owner, "--for=jsonpath={.status.replicas}=1", "--timeout=120s")
        kubectl("delete", "configmap/settings", "--wait=false")
        found = {}
        for api_version in kubectl("api-versions").decode().split():
            group, _, version = api_version.rpartition("/")
            root = f"/apis/{api_version}" if group else "/api/v1"
            for each in get(root)["resources"]:
                if "watch" in each["verbs"]:
                    names = {"group": group, "version": version, "plural": each["name"]}
                    resource = Resource(
                        **names, kind=each["kind"], namespaced=each["namespaced"], verbs=frozenset()
                    )
                    found[resource] = get(f"{root}/{resource.plural}")
    return found


def assert_same(library, make_lazy, stock):
    """Each check gets a new lazy model, since using one changes how it works."""
    assert make_lazy() == stock
    assert stock == make_lazy()
    assert make_lazy().to_dict() == stock.to_dict()
    assert repr(make_lazy()) == repr(stock)
    assert json.dumps(library.body(make_lazy())) == json.dumps(library.body(stock))
    for duplicate in (copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))):
        assert duplicate(make_lazy()) == stock
    if library.is_pydantic:
        assert make_lazy().model_dump_json() == stock.model_dump_json()


def test_every_object_equals_the_stock_model(library, lists):
    compared, rejected = [], []
    for resource, listed in lists.items():
        model = library.codec.model_for(resource.group, resource.version, resource.kind)
        for item in listed["items"] if model else ():
            document = {"kind": resource.kind, "apiVersion": resource.api_version} | item
            name, packed = model.__name__, pack(document, resource)
            try:
                stock = library.stock(document, name)
            except ValueError:  # Some stock models refuse what the server really sends.
                assert library.unpacked(packed, model).to_dict()["metadata"]["name"] == packed.name
                rejected.append(name)
                continue
            assert_same(library, lambda: library.unpacked(packed, model), stock)  # noqa: B023
            assert library.decoded(document, name) == stock
            compared.append(name)
    assert len(set(compared)) >= 40
    # The server sends null for their `eventTime` and `endpoints`.
    assert set(rejected) <= {"EventsV1Event", "V1EndpointSlice"}

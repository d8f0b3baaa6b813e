"""What differs between releases, and restarts: each real release beside the fake acting as it."""

import os
import shutil

import pytest

from kcache.testing import ControlPlane, FakeApiServer
from tests.conformance.samples import READY, config_map, eviction, make, pod
from tests.conformance.test_discovery import AGGREGATED
from tests.conformance.wire import Wire

RELEASES = ["1.25.3", "1.29.4", "1.34.3"]
STREAMING = {"sendInitialEvents": "true", "resourceVersionMatch": "NotOlderThan"}
STREAMING |= {"allowWatchBookmarks": "true", "resourceVersion": ""}


@pytest.fixture(scope="module", params=RELEASES)
def release(request):
    return request.param


@pytest.fixture(scope="module", params=["fake", pytest.param("real", marks=pytest.mark.real)])
def cluster(request, release):
    if request.param == "real":
        if os.environ.get("KUBEBUILDER_ASSETS") and not shutil.which("micromamba"):
            pytest.skip("KUBEBUILDER_ASSETS holds one release, and others need micromamba")
        server = ControlPlane(version=release, watch_progress=False)
    else:
        server = FakeApiServer(version=release, watch_progress=False, version_wait=0.01)
    with server:
        yield server


def test_version(api, release):
    assert api.get("/version")["gitVersion"].startswith(f"v{release}")


@pytest.mark.real
def test_the_fake_serves_every_kind_of_the_release(api, release):
    def kinds(wire):
        groups = wire.get("/apis")["groups"]
        versions = [each["groupVersion"] for group in groups for each in group["versions"]]
        roots = ["/api/v1", *(f"/apis/{version}" for version in versions)]
        names = ((root, each["name"]) for root in roots for each in wire.get(root)["resources"])
        return {(root, name) for root, name in names if "/" not in name}

    with FakeApiServer(version=release) as fake:
        assert kinds(Wire(fake.configuration, "default")) == kinds(api)


def test_discovery_format(api, release):
    accept = f"{AGGREGATED.format('v2')},{AGGREGATED.format('v2beta1')},application/json"
    served = {"1.25.3": "v1", "1.29.4": "v2beta1", "1.34.3": "v2"}[release]
    assert api.get("/apis", headers={"Accept": accept})["apiVersion"].split("/")[-1] == served


def test_streaming_lists_fail_each_in_its_own_way(api, release):
    reply = api.get("pods", watch="true", **STREAMING)
    status = reply["object"] if reply.status == 200 else reply.body
    http_status, code, words = {
        "1.25.3": (422, 422, "resourceVersionMatch is forbidden for watch"),
        "1.29.4": (422, 422, "unless the WatchList feature gate is enabled"),
        "1.34.3": (200, 500, "RequestWatchProgress is disabled"),
    }[release]
    assert (reply.status, status["code"]) == (http_status, code) and words in status["message"]


def test_an_idle_cache_never_reaches_a_lists_version(api):
    version = api.get("secrets").version
    assert api.get("secrets", resourceVersion=version).refusal == (504, "Timeout")


def test_a_watch_without_a_version(api, release):
    assert api.post("configmaps", config_map()).ok
    assert api.post("serviceaccounts", make("v1", "ServiceAccount", "a")).ok
    with api.watch("configmaps", resourceVersion="") as events:
        ((kind, first),) = events.take(1)
    assert (kind, first.get("code")) == (("ERROR", 504) if release == "1.34.3" else ("ADDED", None))


def test_the_version_in_a_deletes_reply(api, release):
    created = api.post("serviceaccounts", make("v1", "ServiceAccount", "a"))
    assert (api.delete("serviceaccounts/a").version == created.version) == (release == "1.25.3")


def test_pod_generation_and_disruption_condition(api, release):
    created = api.post("pods", pod(nodeName="n"))
    assert ("generation" in created["metadata"]) == (release == "1.34.3")
    assert (
        api.patch("pods/a/status", {"status": READY}).ok
        and api.post("pods/a/eviction", eviction()).ok
    )
    assert len(api.get("pods/a")["status"]["conditions"]) == (1 if release == "1.25.3" else 2)


def test_a_restart_keeps_objects_but_expires_versions(api, cluster):
    version = api.post("configmaps", config_map()).version
    assert api.post("secrets", make("v1", "Secret", "unrelated")).ok
    cluster.faults.restart() if hasattr(cluster, "faults") else cluster.restart_apiserver()
    assert api.get("configmaps/a").version == version
    with api.watch("configmaps", resourceVersion=version, timeoutSeconds=10) as events:
        ((kind, status),) = events.rest()
    assert (kind, status["code"], status["reason"]) == ("ERROR", 410, "Expired")
    assert status["message"].startswith(f"too old resource version: {version} (")


@pytest.mark.parametrize("kind", ["fake", pytest.param("real", marks=pytest.mark.real)])
def test_a_working_streaming_list(kind):
    real = kind == "real"
    with ControlPlane(streaming_lists=True) if real else FakeApiServer() as server:
        api = Wire(server.configuration, "default")
        created = api.post("configmaps", config_map())
        with api.watch("configmaps", **STREAMING) as events:
            added, (marker, bookmark) = events.take(2)
            assert api.delete("configmaps/a").ok and events.take(1)[0][0] == "DELETED"
    assert (added, marker) == (("ADDED", created.ok), "BOOKMARK")
    assert bookmark["metadata"]["annotations"] == {"k8s.io/initial-events-end": "true"}
    assert int(bookmark["metadata"]["resourceVersion"]) >= int(created.version)

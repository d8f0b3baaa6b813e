import pytest

from tests.conformance.samples import make
from tests.conformance.wire import eventually

AGGREGATED = "application/json;g=apidiscovery.k8s.io;v={};as=APIGroupDiscoveryList"
V2 = {"Accept": AGGREGATED.format("v2")}
API_SERVICES = "/apis/apiregistration.k8s.io/v1/apiservices"


def versions_of(api, group):
    items = api.get("/apis", headers=V2)["items"]
    return next((each["versions"] for each in items if each["metadata"]["name"] == group), None)


def test_version(api):
    version = api.get("/version").ok
    assert (version["major"], version["minor"], version["gitVersion"][:6]) == ("1", "34", "v1.34.")


def test_legacy_discovery(api):
    assert api.get("/api")["versions"] == ["v1"]
    apps = {"groupVersion": "apps/v1", "version": "v1"}
    assert {"name": "apps", "versions": [apps], "preferredVersion": apps} in api.get("/apis")[
        "groups"
    ]
    entries = {each["name"]: each for each in api.get("/api/v1")["resources"]}
    assert (entries["pods"]["shortNames"], entries["nodes"]["namespaced"]) == (["po"], False)
    assert entries["pods/eviction"] == {
        "name": "pods/eviction",
        "singularName": "",
        "namespaced": True,
        "group": "policy",
        "version": "v1",
        "kind": "Eviction",
        "verbs": ["create"],
    }


def test_aggregated_discovery_of_the_core_group(api):
    reply = api.get("/api", headers=V2)
    (core,) = reply["items"]
    assert reply.headers["Content-Type"] == V2["Accept"] and "name" not in core["metadata"]
    pods = next(each for each in core["versions"][0]["resources"] if each["resource"] == "pods")
    assert pods["responseKind"] == {"group": "", "version": "", "kind": "Pod"}
    assert (pods["scope"], pods["singularResource"]) == ("Namespaced", "pod")


def test_etags_need_their_quotes(api):
    tag = api.get("/api", headers=V2).headers["ETag"]
    unchanged = api.get("/api", headers=V2 | {"If-None-Match": tag})
    assert (unchanged.status, unchanged.headers["Content-Type"]) == (304, None)
    assert api.get("/api", headers=V2 | {"If-None-Match": tag.strip('"')}).status == 200
    assert api.get("/apis", headers=V2 | {"If-None-Match": tag}).status == 200


@pytest.mark.parametrize(("fallback", "status"), [("", 406), (",application/json", 200)])
def test_an_unserved_format_needs_a_fallback(api, fallback, status):
    accept = AGGREGATED.format("v2beta1") + fallback
    assert api.get("/apis", headers={"Accept": accept}).status == status


def test_a_definition_appears_and_disappears(api, widgets):
    tag = api.get("/apis", headers=V2).headers["ETag"]
    widgets.define()
    eventually(lambda: (versions_of(api, widgets.group) or [{}])[0].get("resources"))
    (entry,) = versions_of(api, widgets.group)[0]["resources"]
    assert entry["responseKind"] == {"group": widgets.group, "version": "v1", "kind": "Widget"}
    assert api.get("/apis", headers=V2).headers["ETag"] != tag
    assert api.delete(widgets.definition).ok
    eventually(lambda: versions_of(api, widgets.group) is None)


def test_an_api_service_without_a_backend(api, unique):
    group = f"{unique}.example.com"
    spec = {"group": group, "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1}
    spec |= {"service": {"namespace": unique, "name": "absent"}, "insecureSkipTLSVerify": True}
    assert api.post(
        API_SERVICES, make("apiregistration.k8s.io/v1", "APIService", f"v1.{group}", spec=spec)
    ).ok
    try:
        eventually(lambda: api.get(f"/apis/{group}/v1").data == b"service unavailable\n")
        eventually(lambda: versions_of(api, group) == [{"version": "v1", "freshness": "Stale"}])
        assert api.get(f"/apis/{group}/v1/things").status == 503
        assert api.get(f"/apis/{group}").status == 200
    finally:
        assert api.delete(f"{API_SERVICES}/v1.{group}").ok
        eventually(lambda: versions_of(api, group) is None)


def test_the_servers_own_groups_have_local_api_services(api, widgets):
    def read(name):
        return api.get(f"/apis/apiregistration.k8s.io/v1/apiservices/{name}")

    widgets.define()
    eventually(lambda: read(f"v1.{widgets.group}").status == 200)
    for name in ("v1.", "v1.apps", f"v1.{widgets.group}"):
        assert "service" not in read(name)["spec"]
    assert api.delete(widgets.definition).ok
    eventually(lambda: read(f"v1.{widgets.group}").status == 404)

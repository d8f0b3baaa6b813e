import pytest

from tests.conformance.conftest import DEFINITIONS
from tests.conformance.samples import definition
from tests.conformance.wire import STRATEGIC, eventually

PORT = {"type": "object", "required": ["name"]}
PORT["properties"] = {"name": {"type": "string"}, "number": {"type": "integer"}}
SPEC = {
    "type": "object",
    "required": ["size"],
    "properties": {
        "size": {"type": "integer", "minimum": 1},
        "color": {"type": "string", "enum": ["red", "blue"], "default": "red"},
        "code": {"type": "string", "pattern": "^[a-z]+$", "maxLength": 3},
        "free": {"type": "object", "x-kubernetes-preserve-unknown-fields": True},
        "ports": {
            "type": "array",
            "items": PORT,
            "x-kubernetes-list-type": "map",
            "x-kubernetes-list-map-keys": ["name"],
        },
    },
}
SCHEMA = {"type": "object", "properties": {"spec": SPEC}}


def test_a_definition_becomes_established(api, widgets):
    widgets.define()
    status = api.get(widgets.definition)["status"]
    conditions = {each["type"]: each["status"] for each in status["conditions"]}
    assert conditions == {"NamesAccepted": "True", "Established": "True"}
    names = {"plural": "widgets", "singular": "widget", "kind": "Widget", "listKind": "WidgetList"}
    assert (status["acceptedNames"], status["storedVersions"]) == (names, ["v1"])


def test_invalid_definitions(api, widgets):
    misnamed = definition(widgets.group) | {"metadata": {"name": f"other.{widgets.group}"}}
    assert api.post(DEFINITIONS, misnamed).fields == {"metadata.name"}
    untyped = {"type": "object", "properties": {"spec": {}}}
    assert api.post(DEFINITIONS, definition(widgets.group, schema=untyped)).status == 422
    for keywords, status in [({"required": "spec"}, 400), ({"type": "Object"}, 422)]:
        assert (
            api.post(DEFINITIONS, definition(widgets.group, schema=SCHEMA | keywords)).status
            == status
        )
    assert api.post(DEFINITIONS, definition(widgets.group, storage=False)).status == 422


def test_lists_keep_kinds_and_an_empty_continue(api, widgets):
    created = api.post(widgets.define(), widgets.make(spec={"a": None, "b": []})).ok
    listed = api.get(widgets.path)
    assert (listed["kind"], listed["items"]) == ("WidgetList", [created])
    assert listed["metadata"]["continue"] == ""
    assert (created["spec"], created["metadata"]["generation"]) == ({"a": None, "b": []}, 1)


def test_what_a_custom_resource_refuses(api, widgets):
    path = widgets.define()
    assert api.post(path, {"metadata": {"name": "a"}}).status == 400
    assert api.post(path, widgets.make() | {"kind": "Gadget"}).fields == {"kind"}
    assert api.post(path, widgets.make()).ok
    assert api.put(f"{path}/a", widgets.make()).fields == {"metadata.resourceVersion"}
    assert api.patch(f"{path}/a", {}, STRATEGIC).refusal == (415, "UnsupportedMediaType")
    assert api.patch(f"{path}/a/status", {}).refusal == (404, "NotFound")
    assert api.get(path, fieldSelector="spec.a=b")["message"] == "field label not supported: spec.a"
    assert api.get(f"/apis/{widgets.group}/v2/widgets").data == b"404 page not found\n"


def test_schemas_prune_and_default(api, widgets):
    spec = {"size": 1, "typo": 1, "code": None, "free": {"any": 1}}
    reply = api.post(widgets.define(schema=SCHEMA), widgets.make(spec=spec, status={"a": 1}))
    assert reply["spec"] == {"size": 1, "color": "red", "free": {"any": 1}}
    assert "status" not in reply.body and len(reply.headers.get_all("Warning")) == 2


def test_schemas_validate(api, widgets):
    path = widgets.define(schema=SCHEMA)
    for spec, field in [
        ({}, "spec.size"),
        ({"size": 0}, "spec.size"),
        ({"size": "1"}, "spec.size"),
        ({"size": True}, "spec.size"),
        ({"size": 1, "color": "green"}, "spec.color"),
        ({"size": 1, "code": "A"}, "spec.code"),
        ({"size": 1, "code": "abcd"}, "spec.code"),
        ({"size": 1, "ports": [{"name": "a"}, {"name": "a"}]}, "spec.ports[1]"),
    ]:
        assert api.post(path, widgets.make(spec=spec)).fields == {field}


def test_without_a_status_subresource_status_counts_as_spec(api, widgets):
    assert api.post(widgets.define(), widgets.make(status={"a": 1}))["status"] == {"a": 1}
    assert api.patch(f"{widgets.path}/a", {"status": {"a": 2}})["metadata"]["generation"] == 2


def test_the_status_subresource_changes_only_status(api, widgets):
    path = widgets.define(subresources={"status": {}})
    assert "status" not in api.post(path, widgets.make(spec={"a": 1}, status={"a": 1})).ok
    patch = {"metadata": {"labels": {"a": "b"}}, "spec": {"a": 2}, "status": {"a": 2}}
    patched = api.patch(f"{path}/a/status", patch).ok
    assert (patched["spec"], patched["status"]) == ({"a": 1}, {"a": 2})
    assert (patched["metadata"]["generation"], "labels" in patched["metadata"]) == (1, False)
    assert api.patch(f"{path}/a", {"status": None}).ok == patched


def test_the_scale_subresource(api, widgets):
    paths = {"specReplicasPath": ".spec.size", "statusReplicasPath": ".status.size"}
    assert api.post(
        widgets.define(subresources={"scale": paths}), widgets.make(spec={"size": 1})
    ).ok
    assert api.patch(f"{widgets.path}/a/scale", {"spec": {"replicas": 3}})["kind"] == "Scale"
    assert api.get(f"{widgets.path}/a")["spec"] == {"size": 3}


def test_selectable_fields(api, widgets):
    path = widgets.define(schema=SCHEMA, selectableFields=[{"jsonPath": ".spec.size"}])
    for name, size in {"a": 1, "b": 2}.items():
        assert api.post(path, widgets.make(name, spec={"size": size})).ok
    assert api.get(path, fieldSelector="spec.size=2").names == ["b"]


def test_apply_follows_list_types(api, widgets):
    path = widgets.define(schema=SCHEMA)
    for manager in "ab":
        body = widgets.make(spec={"size": 1, "ports": [{"name": manager}]})
        applied = api.apply(f"{path}/a", body, manager).ok
    assert applied["spec"]["ports"] == [{"name": "a"}, {"name": "b"}]


def test_versions_share_their_objects(api, widgets):
    body = definition(widgets.group, scope="Cluster")
    body["spec"]["versions"].insert(
        0, body["spec"]["versions"][0] | {"name": "v2beta1", "storage": False}
    )
    created = api.post(widgets.define(body), widgets.make()).ok
    other = api.get(f"/apis/{widgets.group}/v2beta1/widgets/a").ok
    assert other == created | {"apiVersion": f"{widgets.group}/v2beta1"}
    group = eventually(lambda: api.get(f"/apis/{widgets.group}").ok)
    assert [each["version"] for each in group["versions"]] == ["v1", "v2beta1"]


@pytest.mark.parametrize("finalizers", [[], ["plain-names-do-here"]])
def test_deleting_a_definition_deletes_its_objects_and_ends_watches(api, widgets, finalizers):
    created = api.post(widgets.define(), widgets.make(meta={"finalizers": finalizers}))
    with api.watch(widgets.path, resourceVersion=created.version) as events:
        assert api.delete(widgets.definition)["metadata"]["deletionTimestamp"]
        if finalizers:
            assert events.take(1)[0][0] == "MODIFIED"
            assert api.post(widgets.path, widgets.make("b")).status == 403
            assert api.patch(f"{widgets.path}/a", {"metadata": {"finalizers": []}}).ok
        assert [kind for kind, _ in events.rest()] == ["DELETED"]
    eventually(lambda: api.get(widgets.path).data == b"404 page not found\n")


def test_editing_a_definition_ends_watches(api, widgets):
    with api.watch(widgets.define()) as events:
        assert api.patch(widgets.definition, {"spec": {"names": {"shortNames": ["wd"]}}}).ok
        assert events.rest() == []

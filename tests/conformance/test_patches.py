import pytest

from tests.conformance.samples import config_map, pod, workload
from tests.conformance.wire import APPLY, JSON_PATCH, MERGE, STRATEGIC


def containers(*names):
    return [{"name": name, "image": "app:1"} for name in names]


def in_template(spec):
    return {"spec": {"template": {"spec": spec}}}


def images(reply):
    found = reply.ok["spec"]["template"]["spec"]["containers"]
    return [f"{each['name']}={each['image']}" for each in found]


def owners(reply):
    entries = reply.ok["metadata"]["managedFields"]
    return {(each["manager"], each["operation"]): each["fieldsV1"] for each in entries}


def test_merge_patch(api):
    assert api.post("configmaps", config_map(data={"a": "1", "b": "2"})).ok
    assert api.patch("configmaps/a", {"data": {"a": None, "c": "3"}})["data"] == {
        "b": "2",
        "c": "3",
    }
    assert "data" not in api.patch("configmaps/a", {"data": {"b": None, "c": None}}).ok


def test_json_patch(api):
    assert api.post("configmaps", config_map(labels={"a/b": "1"})).ok
    operations = [
        {"op": "test", "path": "/data/k", "value": "v"},
        {"op": "test", "path": "/metadata/finalizers", "value": None},
        {"op": "move", "from": "/metadata/labels/a~1b", "path": "/data/moved"},
        {"op": "replace", "path": "/data/absent", "value": "2"},
    ]
    patched = api.patch("configmaps/a", operations, JSON_PATCH).ok
    assert patched["data"] == {"k": "v", "moved": "1", "absent": "2"}


@pytest.mark.parametrize(
    ("content_type", "patch", "status"),
    [
        (JSON_PATCH, [{"op": "test", "path": "/data/k", "value": "other"}], 422),
        (JSON_PATCH, [{"op": "remove", "path": "/data/absent"}], 422),
        (JSON_PATCH, [{"op": "add", "path": "/metadata/labels/a", "value": "b"}], 422),
        (JSON_PATCH, {"data": {}}, 400),
        (MERGE, [], 400),
        (MERGE, {"data": {"k": 1}}, 422),
        (MERGE, {"metadata": {"name": "b"}}, 400),
        (MERGE, {"metadata": {"resourceVersion": "1"}}, 409),
        (STRATEGIC, [{"op": "remove", "path": "/data"}], 400),
        (STRATEGIC, {"metadata": {"ownerReferences": [{"name": "no uid"}]}}, 422),
        ("application/json", {}, 415),
        (APPLY, config_map(), 422),
    ],
)
def test_refused_patches_change_nothing(api, content_type, patch, status):
    created = api.post("configmaps", config_map()).ok
    assert api.patch("configmaps/a", patch, content_type).status == status
    assert api.get("configmaps/a").ok == created


def test_patching_nothing_is_not_found(api):
    assert api.patch("configmaps/a", {}).refusal == (404, "NotFound")


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"containers": [{"name": "b", "image": "app:2"}]}, ["a=app:1", "b=app:2"]),
        ({"containers": containers("c")}, ["c=app:1", "a=app:1", "b=app:1"]),
        ({"containers": [{"name": "a", "$patch": "delete"}]}, ["b=app:1"]),
        ({"containers": [{"$patch": "replace"}, *containers("c")]}, ["c=app:1"]),
        ({"$setElementOrder/containers": [{"name": "b"}, {"name": "a"}]}, ["b=app:1", "a=app:1"]),
    ],
)
def test_strategic_patches_merge_containers_by_name(api, spec, expected):
    assert api.post("deployments", workload(pod_spec={"containers": containers("a", "b")})).ok
    assert images(api.patch("deployments/a", in_template(spec), STRATEGIC)) == expected


def test_a_merge_patch_replaces_lists(api):
    assert api.post("deployments", workload()).ok
    assert images(api.patch("deployments/a", in_template({"containers": containers("c")}))) == [
        "c=app:1"
    ]


def test_strategic_patches_treat_finalizers_as_a_set(api):
    def patch(metadata):
        return api.patch("configmaps/a", {"metadata": metadata}, STRATEGIC)["metadata"][
            "finalizers"
        ]

    assert api.post("configmaps", config_map(finalizers=["x.io/a"])).ok
    assert patch({"finalizers": []}) == ["x.io/a"]
    assert patch({"finalizers": ["x.io/b"]}) == ["x.io/b", "x.io/a"]
    assert patch({"$deleteFromPrimitiveList/finalizers": ["x.io/a"]}) == ["x.io/b"]


def test_strategic_patches_retain_keys(api):
    assert api.post("deployments", workload()).ok
    patch = {"spec": {"strategy": {"$retainKeys": ["type"], "type": "Recreate"}}}
    assert api.patch("deployments/a", patch, STRATEGIC)["spec"]["strategy"] == {"type": "Recreate"}


def test_strategic_patches_merge_conditions_by_type(api):
    assert api.post("pods", pod()).ok
    for kind in ("One", "Two"):
        patch = {"status": {"conditions": [{"type": kind, "status": "True"}]}}
        conditions = api.patch("pods/a/status", patch, STRATEGIC)["status"]["conditions"]
    assert [each["type"] for each in conditions] == ["Two", "One"]


def test_apply_creates_and_then_changes_nothing(api):
    created = api.apply("deployments/a", workload())
    again = api.apply("deployments/a", workload())
    assert (created.status, again.status, again.body) == (201, 200, created.body)


def test_apply_records_what_it_owns(api):
    container = {'k:{"name":"main"}': {".": {}, "f:image": {}, "f:name": {}}}
    template = {"f:metadata": {"f:labels": {"f:app": {}}}, "f:spec": {"f:containers": container}}
    assert owners(api.apply("deployments/a", workload())) == {
        ("me", "Apply"): {"f:spec": {"f:selector": {}, "f:template": template}}
    }


def test_an_update_owns_what_it_changed(api):
    assert api.post("configmaps", config_map(data={"a": "1", "b": "2"})).ok
    assert owners(api.patch("configmaps/a", {"data": {"b": "3"}}, fieldManager="other")) == {
        ("wire", "Update"): {"f:data": {".": {}, "f:a": {}}},
        ("other", "Update"): {"f:data": {"f:b": {}}},
    }


def test_apply_removes_what_it_no_longer_states_unless_shared(api):
    assert api.apply("configmaps/a", config_map(data={"a": "1", "b": "2", "c": "3"})).ok
    assert api.apply("configmaps/a", config_map(data={"b": "2", "d": "4"}), "other").ok
    reply = api.apply("configmaps/a", config_map(data={"a": "1"}))
    assert reply["data"] == {"a": "1", "b": "2", "d": "4"}


def test_apply_merges_and_removes_list_items(api):
    def apply(manager, *names):
        body = workload(pod_spec={"containers": containers(*names)})
        return images(api.apply("deployments/a", body, manager))

    assert apply("me", "a", "b") == ["a=app:1", "b=app:1"]
    assert apply("other", "c") == ["a=app:1", "b=app:1", "c=app:1"]
    assert apply("me", "b") == ["b=app:1", "c=app:1"]


def test_apply_conflicts_unless_forced(api):
    assert api.apply("deployments/a", workload()).ok
    changed = workload(pod_spec={"containers": [{"name": "main", "image": "app:2"}]})
    refused = api.apply("deployments/a", changed, "other")
    field = '.spec.template.spec.containers[name="main"].image'
    assert refused.refusal == (409, "Conflict")
    assert refused["message"] == f'Apply failed with 1 conflict: conflict with "me": {field}'
    assert refused["details"]["causes"] == [
        {"reason": "FieldManagerConflict", "message": 'conflict with "me"', "field": field}
    ]
    assert images(api.apply("deployments/a", changed, "other", force="true")) == ["main=app:2"]
    assert api.apply("deployments/a", workload()).status == 409


def test_apply_conflicts_with_a_scale(api):
    assert api.apply("deployments/a", workload(replicas=1)).ok
    assert api.patch("deployments/a/scale", {"spec": {"replicas": 5}}).ok
    assert api.apply("deployments/a", workload(replicas=1))["message"] == (
        'Apply failed with 1 conflict: conflict with "wire" with subresource "scale" using apps/v1:'
        " .spec.replicas"
    )


def test_apply_creates_under_any_version_but_under_no_uid(api):
    def apply(**metadata):
        body = config_map()
        return api.apply("configmaps/a", body | {"metadata": body["metadata"] | metadata})

    assert apply(uid="gone").status == 409
    assert [apply(resourceVersion=str(2**63 - 1)).status for _ in range(2)] == [201, 409]


def test_apply_to_status(api):
    body = {"apiVersion": "apps/v1", "kind": "Deployment", "status": {"replicas": 2}}
    assert api.apply("deployments/a/status", body).status == 404
    assert api.apply("deployments/a", workload()).ok
    assert api.apply("deployments/a/status", body).ok["status"] == {"replicas": 2}
    assert api.apply("deployments/a", workload()).ok["status"] == {"replicas": 2}


@pytest.mark.parametrize(
    ("body", "status"),
    [({"metadata": {"name": "a"}}, 400), (config_map() | {"dat": {}}, 500), (config_map("b"), 400)],
)
def test_refused_applies(api, body, status):
    assert api.apply("configmaps/a", body).status == status

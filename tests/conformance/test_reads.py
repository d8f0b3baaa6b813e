import gzip

import pytest

from tests.conformance.samples import config_map, make, node, pod

METADATA = "application/json;as=PartialObjectMetadata{};g=meta.k8s.io;v=v1"


def fill(api, *names):
    return [api.post("configmaps", config_map(name)).ok for name in names]


def test_list_items_lack_the_kind_that_a_get_has(api):
    (created,) = fill(api, "a")
    listed = api.get("configmaps").ok
    assert api.get("configmaps/a").ok == created
    assert (listed["kind"], listed["apiVersion"]) == ("ConfigMapList", "v1")
    assert listed["metadata"].keys() == {"resourceVersion"}
    assert [item | {"kind": "ConfigMap", "apiVersion": "v1"} for item in listed["items"]] == [
        created
    ]
    assert "kind" not in listed["items"][0]


def test_a_missing_namespace_lists_as_empty(api):
    assert api.get("/api/v1/namespaces/absent/pods").ok["items"] == []


def test_lists_sort_by_the_joined_key(api, unique):
    keys = [("-b", "a"), ("", "a"), ("", "a-b"), ("", "a.b"), ("", "a0"), ("0", "a")]
    for suffix, name in reversed(keys):
        api.post("/api/v1/namespaces", make("v1", "Namespace", unique + suffix))
        body = config_map(name, labels={"test": unique})
        assert api.post(f"/api/v1/namespaces/{unique}{suffix}/configmaps", body).ok
    items = api.get("/api/v1/configmaps", labelSelector=f"test={unique}")["items"]
    found = [
        (i["metadata"]["namespace"].removeprefix(unique), i["metadata"]["name"]) for i in items
    ]
    assert found == keys


@pytest.mark.parametrize(
    ("path", "message", "details"),
    [
        ("pods/x", 'pods "x" not found', {"name": "x", "kind": "pods"}),
        (
            "deployments/x",
            'deployments.apps "x" not found',
            {"name": "x", "group": "apps", "kind": "deployments"},
        ),
        ("nothings", "the server could not find the requested resource", {}),
        ("pods/x/nothing", "the server could not find the requested resource", {}),
        ("nodes", "the server could not find the requested resource", {}),
        ("/api/v1/pods/x", "the server could not find the requested resource", {}),
    ],
)
def test_not_found(api, path, message, details):
    assert api.get(path).body == {
        "kind": "Status",
        "apiVersion": "v1",
        "metadata": {},
        "status": "Failure",
        "message": message,
        "reason": "NotFound",
        "details": details,
        "code": 404,
    }


@pytest.mark.parametrize("path", ["/apis/absent.example.com/v1/things", "/apis/absent.example.com"])
def test_an_unknown_group_is_a_text_404(api, path):
    reply = api.get(path)
    assert (reply.status, reply.data) == (404, b"404 page not found\n")


@pytest.mark.parametrize(
    ("selector", "names"),
    [
        ("a=b", ["b"]),
        ("a!=b", ["empty", "none", "two"]),
        ("a=", ["empty"]),
        ("a in (b,)", ["b", "empty"]),
        ("a>1", ["two"]),
        ("!a", ["none"]),
        ("a,a notin (2)", ["b", "empty"]),
    ],
)
def test_label_selectors(api, selector, names):
    for name, labels in {
        "b": {"a": "b"},
        "empty": {"a": ""},
        "two": {"a": "2"},
        "none": {},
    }.items():
        assert api.post("configmaps", config_map(name, labels=labels)).ok
    assert api.get("configmaps", labelSelector=selector).names == names


@pytest.mark.parametrize(
    ("selector", "names"),
    [
        ("spec.nodeName=n", ["placed"]),
        ("spec.nodeName=", ["free"]),
        ("spec.hostNetwork=false,status.phase==Pending", ["free", "placed"]),
        ("metadata.name!=free", ["placed"]),
    ],
)
def test_field_selectors(api, selector, names):
    assert api.post("pods", pod("free")).ok and api.post("pods", pod("placed", nodeName="n")).ok
    assert api.get("pods", fieldSelector=selector).names == names


@pytest.mark.parametrize(
    ("path", "query", "message"),
    [
        (
            "pods",
            {"labelSelector": "a b"},
            "unable to parse requirement: found 'b', expected: in, notin, =, ==, !=, gt, lt",
        ),
        ("pods", {"fieldSelector": "spec.foo=a"}, "field label not supported: spec.foo"),
        ("jobs", {"fieldSelector": "spec.foo=a"}, 'field label "spec.foo" not supported for Job'),
        (
            "/api/v1/nodes",
            {"fieldSelector": "metadata.namespace=a"},
            "field label not supported: metadata.namespace",
        ),
        (
            "configmaps",
            {"fieldSelector": "spec.foo=a"},
            '"spec.foo" is not a known field selector: only "metadata.name", "metadata.namespace"',
        ),
        ("pods", {"limit": "x"}, 'strconv.ParseInt: parsing "x": invalid syntax'),
    ],
)
def test_bad_queries(api, path, query, message):
    reply = api.get(path, **query)
    assert (reply.refusal, reply["message"]) == ((400, "BadRequest"), message)


def test_pages_show_one_moment(api):
    fill(api, "a", "b", "c", "d")
    first = api.get("configmaps", limit=2)
    assert (first.names, first["metadata"]["remainingItemCount"]) == (["a", "b"], 2)
    before = api.get("configmaps/d").ok
    fill(api, "bb")
    assert api.delete("configmaps/c").ok and api.patch("configmaps/d", {"data": {"k": "w"}}).ok
    second = api.get("configmaps", limit=2, **{"continue": first["metadata"]["continue"]})
    assert (second.names, second["items"][1]["data"]) == (["c", "d"], before["data"])
    assert second["metadata"] == {"resourceVersion": first.version}


def test_a_filtered_page_does_not_count_the_rest(api):
    fill(api, "a", "b")
    page = api.get("configmaps", limit=1, labelSelector="!x")
    assert page["metadata"].keys() == {"resourceVersion", "continue"}


def test_an_exact_version_lists_the_past(api):
    (first,) = fill(api, "a")
    fill(api, "b")
    version = first["metadata"]["resourceVersion"]
    past = api.get("configmaps", resourceVersion=version, resourceVersionMatch="Exact")
    assert (past.names, past.version) == (["a"], version)


def test_version_zero_ignores_the_limit(api):
    version = fill(api, "a", "b")[1]["metadata"]["resourceVersion"]
    assert api.get("configmaps", resourceVersion=version).names == ["a", "b"]
    assert api.get("configmaps", resourceVersion="0", limit=1).names == ["a", "b"]


@pytest.mark.fake_apiserver(version_wait=0.01)
def test_a_future_version_times_out(api):
    reply = api.get("configmaps", resourceVersion=10**12)
    assert (reply.refusal, reply.headers["Retry-After"]) == ((504, "Timeout"), "1")
    assert reply["details"]["causes"][0]["reason"] == "ResourceVersionTooLarge"


@pytest.mark.parametrize(
    ("query", "status"),
    [
        ({"continue": "nonsense"}, 400),
        ({"resourceVersionMatch": "Exact"}, 422),
        ({"resourceVersionMatch": "Exact", "resourceVersion": "0"}, 422),
        ({"resourceVersionMatch": "Newest", "resourceVersion": "1"}, 422),
        ({"sendInitialEvents": "true"}, 422),
        ({"resourceVersion": "abc"}, 400),
    ],
)
def test_bad_list_options(api, query, status):
    assert api.get("configmaps", **query).status == status


def test_metadata_only(api):
    (created,) = fill(api, "a")
    partial = {"kind": "PartialObjectMetadata", "apiVersion": "meta.k8s.io/v1"}
    partial["metadata"] = created["metadata"]
    listed = api.get("configmaps", headers={"Accept": METADATA.format("List")})
    assert (listed["kind"], listed["items"]) == ("PartialObjectMetadataList", [partial])
    assert api.get("configmaps/a", headers={"Accept": METADATA.format("")}).ok == partial


def test_a_page_of_metadata_counts_the_rest(api):
    for name in "abc":
        version = api.post("configmaps", config_map(name)).version
    accept = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
    page = api.get("configmaps", headers={"Accept": accept}, limit=1)
    assert (page.names, page["metadata"]["remainingItemCount"]) == (["a"], 2)
    assert int(page.version) >= int(version)


def test_an_empty_metadata_list_has_null_items(api):
    assert api.get("configmaps", headers={"Accept": METADATA.format("List")})["items"] is None


@pytest.mark.parametrize("accept", [METADATA.format(""), "text/html"])
def test_an_impossible_form_is_not_acceptable(api, accept):
    assert api.get("configmaps", headers={"Accept": accept}).refusal == (406, "NotAcceptable")


def test_tables(api):
    fill(api, "a")
    table = api.get(
        "configmaps", headers={"Accept": "application/json;as=Table;g=meta.k8s.io;v=v1"}
    )
    assert (table["kind"], table["columnDefinitions"][0]["name"]) == ("Table", "Name")
    assert table["rows"][0]["cells"][0] == table["rows"][0]["object"]["metadata"]["name"] == "a"


def test_only_large_replies_are_compressed(api):
    assert api.post("configmaps", config_map("large", {"k": "x" * 140_000})).ok
    fill(api, "small")
    headers = {"Accept-Encoding": "gzip"}
    assert "Content-Encoding" not in api.get("configmaps/small", headers=headers).headers
    large = api.get("configmaps/large", headers=headers)
    assert gzip.decompress(large.data) == api.get("configmaps/large").data


def test_both_event_groups_show_the_same_events(api):
    subject = {"kind": "Pod", "name": "p", "namespace": api.namespace}
    assert api.post("events", make("v1", "Event", "e", involvedObject=subject, message="hi")).ok
    path = f"/apis/events.k8s.io/v1/namespaces/{api.namespace}/events"
    (event,) = api.get(path, fieldSelector="regarding.name=p")["items"]
    assert (event["regarding"], event["note"]) == (subject, "hi")


def test_cluster_scoped_objects_have_no_namespace(api, unique):
    body = node(unique) | {"metadata": {"name": unique, "namespace": "ignored"}}
    assert "namespace" not in api.post("/api/v1/nodes", body).ok["metadata"]
    assert api.delete(f"/api/v1/nodes/{unique}").ok["status"] == "Success"


def test_a_resource_without_the_watch_verb_refuses_it(api):
    assert api.get("/api/v1/componentstatuses", watch="true").refusal == (405, "MethodNotAllowed")

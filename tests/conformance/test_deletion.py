import pytest

from tests.conformance.samples import config_map, job, make, pod, workload

HOLD = {"finalizers": ["example.com/hold"]}


def test_most_deletes_reply_with_a_status(api):
    created = api.post("deployments", workload())
    with api.watch("deployments", resourceVersion=created.version) as events:
        details = {"name": "a", "group": "apps", "kind": "deployments"}
        assert api.delete("deployments/a").body == {
            "kind": "Status",
            "apiVersion": "v1",
            "metadata": {},
            "status": "Success",
            "details": details | {"uid": created["metadata"]["uid"]},
        }
        ((kind, last),) = events.take(1)
    assert kind == "DELETED" and int(last["metadata"]["resourceVersion"]) > int(created.version)
    assert "deletionTimestamp" not in last["metadata"]
    assert api.delete("deployments/a").refusal == (404, "NotFound")


def test_some_reply_with_the_object_of_the_event(api):
    created = api.post("serviceaccounts", make("v1", "ServiceAccount", "a"))
    with api.watch("serviceaccounts", resourceVersion=created.version) as events:
        deleted = api.delete("serviceaccounts/a").ok
        assert events.take(1) == [("DELETED", deleted)]


@pytest.mark.parametrize(
    ("spec", "query"), [({}, {}), ({"nodeName": "n"}, {"gracePeriodSeconds": 0})]
)
def test_an_immediate_pod_delete_is_two_events(api, spec, query):
    created = api.post("pods", pod(**spec))
    with api.watch("pods", resourceVersion=created.version) as events:
        deleted = api.delete("pods/a", **query).ok
        (first, marked), second = events.take(2)
    assert (first, marked["metadata"]["deletionGracePeriodSeconds"]) == ("MODIFIED", 0)
    assert second == ("DELETED", deleted)


def test_a_grace_period_can_only_be_shortened(api):
    assert api.post("pods", pod(nodeName="n")).ok
    first = api.delete("pods/a").ok
    assert first["metadata"]["deletionGracePeriodSeconds"] == 30
    assert first["metadata"]["deletionTimestamp"] > first["metadata"]["creationTimestamp"]
    assert api.delete("pods/a").ok == api.delete("pods/a", {"gracePeriodSeconds": 60}).ok == first
    shorter = api.delete("pods/a", {"gracePeriodSeconds": 20}).ok["metadata"]
    assert shorter["deletionGracePeriodSeconds"] == 20
    assert shorter["deletionTimestamp"] < first["metadata"]["deletionTimestamp"]
    assert api.delete("pods/a", {"gracePeriodSeconds": 0}).ok
    assert api.get("pods/a").status == 404


def test_a_finished_pod_goes_at_once(api):
    assert api.post("pods", pod(nodeName="n")).ok
    assert api.patch("pods/a/status", {"status": {"phase": "Succeeded"}}).ok
    assert api.delete("pods/a").ok and api.get("pods/a").status == 404


def test_a_pod_outlasts_its_finalizer_while_in_its_grace_period(api):
    assert api.post("pods", pod(meta=HOLD, nodeName="n")).ok and api.delete("pods/a").ok
    assert api.patch("pods/a", {"metadata": {"finalizers": None}}).ok
    assert api.get("pods/a").status == 200


def test_a_finalizer_holds_an_object(api):
    assert api.post("deployments", workload() | {"metadata": {"name": "a", **HOLD}}).ok
    marked = api.delete("deployments/a")
    metadata = marked["metadata"]
    assert (metadata["deletionGracePeriodSeconds"], metadata["generation"]) == (0, 2)
    assert api.delete("deployments/a").ok == marked.ok
    assert api.post("deployments", workload())["message"].startswith("object is being deleted: ")
    more = {"metadata": {"finalizers": ["example.com/hold", "example.com/new"]}}
    assert api.patch("deployments/a", more).fields == {"metadata.finalizers"}
    assert api.patch("deployments/a", {"metadata": {"deletionTimestamp": None}}).ok == marked.ok


def test_removing_the_last_finalizer_deletes(api):
    assert api.post("configmaps", config_map(**HOLD)).ok
    marked = api.delete("configmaps/a")
    with api.watch("configmaps", resourceVersion=marked.version) as events:
        released = api.patch("configmaps/a", {"metadata": {"finalizers": None}})
        ((kind, last),) = events.take(1)
    assert released.version == marked.version and "finalizers" not in released["metadata"]
    assert (kind, last["metadata"]["finalizers"]) == ("DELETED", HOLD["finalizers"])


@pytest.mark.parametrize(
    ("path", "body", "options", "finalizers"),
    [
        ("configmaps", config_map(), {"propagationPolicy": "Foreground"}, ["foregroundDeletion"]),
        ("configmaps", config_map(), {"orphanDependents": True}, ["orphan"]),
        ("jobs", job(), None, ["orphan"]),
        ("jobs", job(), {"propagationPolicy": "Background"}, None),
    ],
)
def test_propagation_is_by_finalizers(api, path, body, options, finalizers):
    assert api.post(path, body).ok
    assert api.delete(f"{path}/a", options)["metadata"].get("finalizers") == finalizers
    assert api.get(f"{path}/a").status == (200 if finalizers else 404)


@pytest.mark.parametrize("key", ["uid", "resourceVersion"])
def test_preconditions(api, key):
    metadata = api.post("configmaps", config_map())["metadata"]
    assert api.delete("configmaps/a", {"preconditions": {key: "1"}}).refusal == (409, "Conflict")
    assert api.delete("configmaps/a", {"preconditions": {key: metadata[key]}}).ok


def test_delete_options_in_protobuf(api):
    def delete(options):
        envelope = b"k8s\0\n\x13\n\x02v1\x12\rDeleteOptions\x12%c%b" % (len(options), options)
        headers = {"Content-Type": "application/vnd.kubernetes.protobuf"}
        return api.delete("pods/a", envelope, headers=headers)

    assert api.post("pods", pod(nodeName="n")).ok
    assert delete(b"\x12\x03\n\x01x").status == 409  # preconditions.uid: x
    assert delete(b"\x08\x00*\x03All").ok  # gracePeriodSeconds: 0, dryRun: All
    metadata = delete(b'\x08\xac\x02"\x06Orphan')["metadata"]
    assert (metadata["deletionGracePeriodSeconds"], metadata["finalizers"]) == (300, ["orphan"])


def test_a_bad_policy_is_invalid(api):
    assert api.post("configmaps", config_map()).ok
    assert api.delete("configmaps/a", propagationPolicy="Soon").fields == {"propagationPolicy"}


def test_a_body_outranks_the_query_even_for_dry_run(api):
    assert api.post("configmaps", config_map()).ok
    assert api.delete("configmaps/a", {"gracePeriodSeconds": 0}, dryRun="All").ok
    assert api.get("configmaps/a").status == 404


def test_deletecollection_replies_with_what_was_there(api):
    doomed = api.post("configmaps", config_map("a", labels={"doomed": "yes"}))
    assert api.post("configmaps", config_map("b")).ok
    (item,) = api.delete("configmaps", labelSelector="doomed")["items"]
    assert "kind" not in item and item["metadata"] == doomed["metadata"]
    assert api.get("configmaps").names == ["b"]


def test_namespace_lifecycle(api):
    path = f"/api/v1/namespaces/{api.namespace}"
    active = api.get(path).ok
    assert (active["spec"], active["status"]) == (
        {"finalizers": ["kubernetes"]},
        {"phase": "Active"},
    )
    assert active["metadata"]["labels"] == {"kubernetes.io/metadata.name": api.namespace}
    assert api.patch(path, {"spec": {"finalizers": None}}).ok["spec"] == active["spec"]
    terminating = api.delete(path).ok
    assert terminating["status"]["phase"] == "Terminating"
    assert api.delete(path).ok == terminating
    assert api.put(f"{path}/finalize", terminating | {"spec": {}}).ok
    assert api.get(path).status == 404


def test_a_terminating_namespace_takes_nothing_new(api):
    assert api.post("configmaps", config_map()).ok
    api.terminate_namespace()
    refused = api.post("configmaps", config_map("b"))
    assert refused.refusal == (403, "Forbidden")
    assert refused["details"]["causes"][0]["reason"] == "NamespaceTerminating"
    assert api.patch("configmaps/a", {"data": None}).ok and api.delete("configmaps/a").ok


def test_the_default_namespace_cannot_be_deleted(api):
    assert api.delete("/api/v1/namespaces/default", dryRun="All").refusal == (403, "Forbidden")

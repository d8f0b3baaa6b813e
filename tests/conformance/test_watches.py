import pytest

from tests.conformance.samples import config_map, make, pod
from tests.conformance.wire import eventually


def summary(events):
    return [(kind, each["metadata"]["name"]) for kind, each in events]


def test_a_watch_resumes_after_its_version(api):
    start = api.post("configmaps", config_map("old")).version
    created = api.post("configmaps", config_map()).ok
    patched = api.patch("configmaps/a", {"data": {"k": "w"}}).ok
    with api.watch("configmaps", resourceVersion=start) as events:
        assert events.take(2) == [("ADDED", created), ("MODIFIED", patched)]
        assert api.delete("configmaps/a").ok
        assert summary(events.take(1)) == [("DELETED", "a")]


def test_list_then_watch_misses_nothing(api):
    assert api.post("configmaps", config_map("a")).ok
    version = api.get("configmaps").version
    assert api.post("configmaps", config_map("b")).ok
    with api.watch("configmaps", resourceVersion=version) as events:
        assert summary(events.take(1)) == [("ADDED", "b")]


def test_version_zero_starts_with_the_present_state(api):
    assert api.post("configmaps", config_map()).ok
    patched = api.patch("configmaps/a", {"data": {"k": "w"}})
    assert api.get("configmaps", resourceVersion=patched.version).ok  # The cache has it now.
    with api.watch("configmaps") as events:
        assert events.take(1) == [("ADDED", patched.ok)]


def test_objects_enter_and_leave_a_label_selector(api):
    start = api.post("configmaps", config_map()).version
    with api.watch("configmaps", resourceVersion=start, labelSelector="in=yes") as events:
        inside = api.patch("configmaps/a", {"metadata": {"labels": {"in": "yes"}}}).ok
        outside = api.patch("configmaps/a", {"metadata": {"labels": {"in": "no"}}})
        entered, left = events.take(2)
    assert entered == ("ADDED", inside)
    inside["metadata"]["resourceVersion"] = outside.version
    assert left == ("DELETED", inside)


def test_a_pod_enters_a_field_selector_when_bound(api):
    start = api.post("pods", pod()).version
    with api.watch("pods", resourceVersion=start, fieldSelector="spec.nodeName=n") as events:
        assert api.post("pods/a/binding", make("v1", "Binding", "a", target={"name": "n"})).ok
        assert summary(events.take(1)) == [("ADDED", "a")]


def test_no_event_for_no_change_a_dry_run_or_another_namespace(api, unique):
    created = api.post("configmaps", config_map())
    with api.watch("configmaps", resourceVersion=created.version) as events:
        assert api.put("configmaps/a", created.ok).ok
        assert api.delete("configmaps/a", dryRun="All").ok
        assert api.post("/api/v1/namespaces/kube-public/configmaps", config_map(unique)).ok
        assert api.post("configmaps", config_map("last")).ok
        assert summary(events.take(1)) == [("ADDED", "last")]
    assert api.delete(f"/api/v1/namespaces/kube-public/configmaps/{unique}").ok


def test_a_watch_from_the_future_is_silent_until_its_clean_end(api):
    with api.watch("configmaps", resourceVersion=10**12, timeoutSeconds=1) as events:
        assert api.post("configmaps", config_map()).ok
        assert events.rest() == []


def test_a_bookmark_comes_shortly_before_the_timeout(api):
    start = api.post("configmaps", config_map("a")).version
    query = {"allowWatchBookmarks": "true", "timeoutSeconds": 4}
    with api.watch("configmaps", resourceVersion=start, **query) as events:
        latest = api.post("configmaps", config_map("b")).version
        _, (kind, bookmark) = events.take(2)
    assert (kind, bookmark["kind"], bookmark["apiVersion"]) == ("BOOKMARK", "ConfigMap", "v1")
    assert bookmark["metadata"].keys() == {"resourceVersion"}
    assert int(bookmark["metadata"]["resourceVersion"]) >= int(latest)


def test_metadata_only_watches(api):
    start = api.post("configmaps", config_map("old")).version
    accept = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
    with api.watch("configmaps", resourceVersion=start, headers={"Accept": accept}) as events:
        partial = {"kind": "PartialObjectMetadata", "apiVersion": "meta.k8s.io/v1"}
        partial["metadata"] = api.post("configmaps", config_map())["metadata"]
        assert events.take(1) == [("ADDED", partial)]


@pytest.mark.parametrize(
    ("query", "status"),
    [
        ({"resourceVersion": "abc"}, 500),
        ({"labelSelector": "a b"}, 400),
        ({"sendInitialEvents": "true"}, 422),
        ({"resourceVersionMatch": "NotOlderThan", "resourceVersion": "1"}, 422),
    ],
)
def test_bad_watches_are_refused_before_the_stream(api, query, status):
    assert api.get("configmaps", watch="true", timeoutSeconds=1, **query).status == status


def test_an_idle_watch_gets_a_bookmark_before_its_timeout(api):
    version = api.get("podtemplates").version
    elsewhere = api.post("configmaps", config_map()).version
    eventually(lambda: api.get("podtemplates", resourceVersion=elsewhere).status == 200)

    def last_events():
        options = {"resourceVersion": version, "allowWatchBookmarks": "true", "timeoutSeconds": 4}
        with api.watch("podtemplates", **options) as events:
            return events.rest()

    kind, bookmark = eventually(last_events)[-1]
    assert kind == "BOOKMARK" and int(bookmark["metadata"]["resourceVersion"]) >= int(elsewhere)

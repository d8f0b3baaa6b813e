import http.client
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conformance.samples import config_map, definition, make
from tests.conformance.test_discovery import V2, versions_of
from tests.conformance.wire import Wire, eventually


@pytest.fixture
def server(fake_apiserver):
    return fake_apiserver


@pytest.fixture
def faults(server):
    return server.faults


@pytest.fixture
def background(faults):
    with ThreadPoolExecutor(4) as pool:
        yield pool.submit
        faults.clear()


def names(events):
    return [each["metadata"]["name"] for _, each in events]


def test_respond_meets_only_matching_requests_so_many_times(faults, wire):
    fault = faults.respond(503, times=2, verb="list", resource="pods")
    assert wire.get("secrets").status == 200
    assert [wire.get("pods").status for _ in range(3)] == [503, 503, 200]
    assert fault.hits == 2


def test_respond_with_a_body_and_headers(faults, wire):
    faults.respond(502, body="<html>", headers={"Content-Type": "text/html", "Retry-After": "x"})
    faults.respond(410)
    first, second = wire.get("pods"), wire.get("pods")
    assert (first.data, first.headers["Retry-After"]) == (b"<html>", "x")
    assert first.headers.get_all("Content-Type") == ["text/html"]
    assert second.refusal == (410, "Expired")


def test_deny_until_lifted(faults, wire):
    with faults.deny(verb="list", namespace="default", user="admin"):
        assert 'User "admin" cannot list resource "pods"' in wire.get("pods")["message"]
        assert wire.get("/api/v1/pods").status == 200
    assert wire.get("pods").status == 200
    with faults.deny():
        assert (wire.get("/api").status, wire.get("pods/a").status) == (200, 403)


@pytest.mark.parametrize("applied", [False, True])
def test_disconnect(server, faults, wire, applied):
    faults.disconnect(applied=applied)
    with pytest.raises(ConnectionError):
        wire.post("configmaps", config_map())
    assert bool(server.objects.get("cm", "a")) == applied


@pytest.mark.parametrize("applied", [False, True])
def test_hang_until_lifted(server, faults, wire, background, applied):
    with faults.hang(applied=applied) as fault:
        reply = background(wire.post, "configmaps", config_map())
        eventually(lambda: fault.hits)
        assert (bool(server.objects.get("cm", "a")), reply.done()) == (applied, False)
    assert reply.result().status == 201


def test_a_held_write_lands_after_its_client_has_left(server, faults):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    with faults.hang() as fault:
        connection.request("POST", "/api/v1/namespaces", '{"metadata": {"name": "late"}}')
        eventually(lambda: fault.hits)
        connection.close()
        eventually(lambda: not server.requests[0].open)
    eventually(lambda: server.objects.get("ns", "late"))


def test_delays_last_at_least_their_time(server, faults, wire):
    with faults.delay(0.05), faults.delay_watches(0.05):
        began = time.monotonic()
        with wire.watch("configmaps") as events:
            server.objects.create(config_map())
            events.take(1)
    assert time.monotonic() - began >= 0.099


def test_requests_beyond_seats_and_queue_get_429(server, faults, wire, background):
    faults.limit_concurrency(1, queue=1, service_time=0, retry_after=7)
    with faults.hang(applied=True, verb="list"):
        replies = [background(wire.get, "pods") for _ in range(2)]
        eventually(lambda: len(server.requests) == 2)
        refused = wire.get("pods")
        with wire.watch("pods"):
            assert len(server.watches) == 1
    assert (refused.status, refused.headers["Retry-After"]) == (429, "7")
    assert refused.data == b"Too many requests, please try again later.\n"
    assert [reply.result().status for reply in replies] == [200, 200]


def test_silence_spares_new_watches_and_hold_does_not(server, faults, wire):
    with wire.watch("configmaps") as old:
        silence = faults.silence_watches(resource="cm")
        server.objects.create(config_map())
        faults.end_watches()
        with wire.watch("configmaps") as new:
            assert names(new.take(1)) == ["a"]
            assert (silence.hits, len(server.watches)) == (0, 2)
        with faults.hold_watches() as hold, wire.watch("configmaps") as held:
            assert hold.hits == 0
            faults.clear()
            assert names(held.take(1)) == names(old.rest()) == ["a"]


def test_held_events_can_be_released_one_by_one_or_lost(server, faults, wire):
    with faults.hold_watches() as hold, wire.watch("configmaps") as events:
        for name in "abc":
            server.objects.create(config_map(name))
        assert hold.waiting == 3
        hold.release()
        assert (names(events.take(1)), hold.waiting) == (["a"], 2)
        with faults.drop_events():
            faults.end_watches()
            hold.lift()
            assert events.rest() == []


@pytest.mark.parametrize("mid_event", [False, True])
def test_a_cut_is_no_clean_end(server, faults, wire, mid_event):
    with wire.watch("configmaps") as events:
        assert faults.cut_watches(resource="pods") == 0
        assert faults.cut_watches(mid_event=mid_event) == 1
        server.objects.create(config_map())
        with pytest.raises(http.client.IncompleteRead) as cut:
            events.rest()
    assert cut.value.partial.startswith(b'{"type":"ADDED"') == mid_event
    assert b"\n" not in cut.value.partial


def test_fragments(server, faults, wire):
    faults.fragment_watches(1)
    created = server.objects.create(config_map(data={"k": "é"}))
    with wire.watch("configmaps") as events:
        assert events.response.read1() == b"{"
        assert created["data"]["k"].encode() in events.response.readline()


def test_ending_with_an_error(faults, wire):
    with wire.watch("pods") as events:
        assert faults.end_watches(error=410) == 1
        assert [(kind, status["code"]) for kind, status in events.rest()] == [("ERROR", 410)]


def test_compaction_expires_versions_and_page_tokens(server, faults, wire):
    server.objects.seed(config_map("a"), config_map("b"))
    page = wire.get("configmaps", limit=1)
    with wire.watch("configmaps", resourceVersion=page.version) as survivor:
        server.objects.seed(config_map("c"))
        faults.compact()
        assert names(survivor.take(1)) == ["c"]
    with wire.watch("configmaps", resourceVersion=page.version) as events:
        assert events.rest()[0][1]["code"] == 410
    expired = wire.get("configmaps", **{"continue": page["metadata"]["continue"]})
    assert expired.refusal == (410, "Expired")
    assert wire.get("configmaps", **{"continue": expired["metadata"]["continue"]}).names == [
        "b",
        "c",
    ]


def test_token_rotation(server, faults, wire):
    faults.accept_token("new")
    with faults.reject_token():
        assert wire.get("pods").status == 401
        assert wire.get("pods", headers={"Authorization": "Bearer new"}).status == 200
    assert wire.get("pods").status == 200
    assert [(r.token, r.user) for r in server.requests[:2]] == [("admin", ""), ("new", "admin")]


def test_an_outage_refuses_connections_and_keeps_the_address(server, faults, wire):
    with wire.watch("pods") as events, faults.outage():
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            events.rest()
        faults.restart()
        with pytest.raises(ConnectionRefusedError):
            wire.get("pods")
        server.objects.create(config_map())
    assert wire.get("configmaps").names == ["a"]


def test_restore_takes_objects_versions_and_definitions_back(server, faults, wire):
    server.objects.seed(config_map("a"))
    snapshot, version = faults.snapshot(), server.resource_version
    for _ in range(2):
        server.objects.seed(config_map("b"), definition())
        newer = server.resource_version
        faults.restore(snapshot)
        listed = wire.get("configmaps")
        assert (listed.names, listed.version) == (["a"], version)
        assert wire.get("/apis/example.com/v1/widgets").status == 404
    with wire.watch("configmaps", resourceVersion=newer) as events:
        server.objects.seed(config_map("unseen"))
        faults.end_watches()
        assert events.rest() == []


@pytest.mark.parametrize("group", ["metrics.k8s.io", "apps"])
def test_a_broken_group(faults, wire, group):
    before = wire.get("/apis", headers=V2).data
    with faults.break_group(f"{group}/v1"):
        assert versions_of(wire, group) == [{"version": "v1", "freshness": "Stale"}]
        assert wire.get(f"/apis/{group}/v1").status == 503
    assert wire.get("/apis", headers=V2).data == before


def test_faults_can_single_out_a_user(server, faults):
    binding = make("rbac.authorization.k8s.io/v1", "ClusterRoleBinding", "all")
    binding["roleRef"] = {"kind": "ClusterRole", "name": "cluster-admin"}
    server.objects.create(
        binding | {"subjects": [{"kind": "Group", "name": "system:authenticated"}]}
    )
    faults.deny(user="bob")
    users = [Wire(server.configuration_for(user), "default") for user in ("alice", "bob")]
    assert [user.get("pods").status for user in users] == [200, 403]


@pytest.mark.parametrize(
    ("make_fault", "error"),
    [
        (lambda f: f.deny(verb="lsit"), ValueError),
        (lambda f: f.deny(resource="podz"), LookupError),
        (lambda f: f.deny(resource="pods/evict"), LookupError),
        (lambda f: f.deny(kind="Pod"), TypeError),
        (lambda f: f.respond(99), ValueError),
        (lambda f: f.respond(500, times=-1), ValueError),
        (lambda f: f.limit_concurrency(0), ValueError),
        (lambda f: f.reject_token("never issued"), ValueError),
        (lambda f: f.break_group("apps"), ValueError),
    ],
)
def test_mistakes_are_errors(faults, make_fault, error):
    with pytest.raises(error):
        make_fault(faults)

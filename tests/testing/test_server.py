import signal
import socket
import subprocess
import sys
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kubernetes_asyncio import client

import kcache
import kcache.testing
from kcache.testing import FakeApiServer
from tests.conformance.samples import config_map, definition, make, pod
from tests.conformance.test_discovery import V2
from tests.conformance.wire import Wire, eventually


def test_every_public_name_loads():
    assert all(getattr(kcache.testing, name).__name__ == name for name in kcache.testing.__all__)


def test_stopping_leaves_nothing_behind_even_with_requests_open():
    threads = set(threading.enumerate())
    server = FakeApiServer()
    server.start()
    wire, kubeconfig = Wire(server.configuration, "default"), server.kubeconfig
    with wire.watch("pods"):
        server.stop()
    assert set(threading.enumerate()) <= threads and not kubeconfig.exists()
    with pytest.raises(ConnectionRefusedError):
        wire.get("pods")
    with pytest.raises(kcache.UsageError, match="not running"):
        server.objects.list("pods")


def test_a_taken_port_is_an_error():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="in use"):
        FakeApiServer(port=taken.getsockname()[1]).start()


@pytest.mark.parametrize(
    "options",
    [
        {"version": "1.99"},
        {"history": -1},
        {"bookmark_interval": 0},
        {"version": "1.25", "streaming_lists": True},
    ],
)
def test_bad_options(options):
    with pytest.raises(ValueError):
        FakeApiServer(**options)


@pytest.mark.fake_apiserver(aggregated_discovery=False, streaming_lists=False)
def test_features_can_be_switched_off_singly(wire):
    assert wire.get("/apis", headers=V2).status == 406
    streaming = {"sendInitialEvents": "true", "resourceVersionMatch": "NotOlderThan"}
    assert wire.get("pods", watch="true", **streaming).status == 422


@pytest.mark.fake_apiserver(history=2)
def test_history_is_bounded_per_resource(fake_apiserver, wire):
    def first_event(path):
        with wire.watch(path, resourceVersion=start) as events:
            return events.take(1)[0][0]

    start = fake_apiserver.resource_version
    fake_apiserver.objects.seed(pod(), config_map("a"), config_map("b"))
    assert first_event("configmaps") == "ADDED"
    fake_apiserver.objects.seed(config_map("c"))
    assert (first_event("configmaps"), first_event("pods")) == ("ERROR", "ADDED")


def test_bookmarks_carry_an_idle_watch_forward(fake_apiserver, wire):
    start = fake_apiserver.resource_version
    with (
        wire.watch("pods", resourceVersion=start, allowWatchBookmarks="true") as wanted,
        wire.watch("pods", resourceVersion=start) as unwanted,
    ):
        version = fake_apiserver.objects.create(config_map())["metadata"]["resourceVersion"]
        fake_apiserver.bookmark_interval = 0.01
        bookmark = {"kind": "Pod", "apiVersion": "v1", "metadata": {"resourceVersion": version}}
        assert wanted.take(2) == [("BOOKMARK", bookmark)] * 2
        fake_apiserver.faults.end_watches()
        assert unwanted.rest() == []


@pytest.mark.fake_apiserver(watch_progress=False)
def test_without_progress_an_idle_watch_gets_no_bookmark(fake_apiserver, wire):
    start = fake_apiserver.resource_version
    with wire.watch("pods", resourceVersion=start, allowWatchBookmarks="true") as events:
        fake_apiserver.objects.create(config_map())
        fake_apiserver.send_bookmarks()
        fake_apiserver.faults.end_watches()
        assert events.rest() == []


STEPS = st.lists(
    st.tuples(st.sampled_from("abc"), st.sampled_from(["in", "out", None])), max_size=8
)


@settings(max_examples=40)
@given(before=STEPS, missed=STEPS, live=STEPS)
def test_a_list_and_its_watch_add_up_to_the_next_list(fake_apiserver, wire, before, missed, live):
    def play(steps):
        for name, side in steps:
            if side:
                fake_apiserver.objects.seed(config_map(name, labels={"side": side}))
            elif fake_apiserver.objects.get("cm", name):
                fake_apiserver.objects.delete("cm", name)

    def state(reply):
        return {item["metadata"]["name"]: item["metadata"] for item in reply["items"]}

    play(before)
    listed = wire.get("configmaps", labelSelector="side=in")
    play(missed)
    with wire.watch(
        "configmaps", labelSelector="side=in", resourceVersion=listed.version
    ) as events:
        play(live)
        fake_apiserver.faults.end_watches()
        replayed = state(listed)
        for kind, each in events.rest():
            name = each["metadata"]["name"]
            assert (replayed.pop(name, None) is None) == (kind == "ADDED")
            replayed |= {} if kind == "DELETED" else {name: each["metadata"]}
    assert replayed == state(wire.get("configmaps", labelSelector="side=in"))
    past = {"resourceVersion": listed.version, "resourceVersionMatch": "Exact"}
    assert wire.get("configmaps", labelSelector="side=in", **past).body == listed.body


def with_field(**schema):
    return definition(schema={"type": "object", "properties": {"a": {"type": "string", **schema}}})


UNENFORCED = {
    "ResourceQuota default/a": make("v1", "ResourceQuota", "a", spec={"hard": {"pods": "1"}}),
    "effect of a Validating": make(
        "admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", "a"
    ),
    "the CEL rule `isURL(self)`": with_field(
        **{"x-kubernetes-validations": [{"rule": "isURL(self)"}]}
    ),
    "the format isbn": with_field(format="isbn"),
    "restricted Pod Security": make(
        "v1",
        "Namespace",
        "a",
        meta={"labels": {"pod-security.kubernetes.io/enforce": "restricted"}},
    ),
}


@pytest.mark.parametrize(("words", "body"), UNENFORCED.items(), ids=UNENFORCED)
def test_what_is_not_enforced_is_said_once_or_refused(fake_apiserver, caplog, words, body):
    for _ in range(2):
        fake_apiserver.objects.create(body)
        fake_apiserver.objects.delete(body["kind"], body["metadata"]["name"])
    (said,) = fake_apiserver.unenforced
    assert words in said and caplog.messages == [said]
    with FakeApiServer(allow_unenforced=False) as strict:
        with pytest.raises(client.ApiException, match=r"does not model .* allow_unenforced"):
            strict.objects.create(body)
        assert strict.unenforced == []


def test_the_client_is_warned_of_what_is_not_enforced(fake_apiserver, wire):
    quota = UNENFORCED["ResourceQuota default/a"]
    assert wire.post("resourcequotas", quota, dryRun="All").ok and not fake_apiserver.unenforced
    assert "does not enforce" in wire.post("resourcequotas", quota).headers["Warning"]


def test_seeding_says_what_is_not_enforced_too(fake_apiserver):
    fake_apiserver.objects.seed(*list(UNENFORCED.values())[:3])
    assert len(fake_apiserver.unenforced) == 3


@pytest.mark.parametrize("rule", ["self.indexOf('x') == 0", "self.all(a, self.all(b, a == b))"])
def test_a_rule_that_turns_out_to_be_beyond_the_library_refuses_nothing(fake_apiserver, rule):
    rules = {"x-kubernetes-validations": [{"rule": rule}]}
    fake_apiserver.objects.create(with_field(type="array", items={"type": "string"}, **rules))
    fake_apiserver.objects.create(make("example.com/v1", "Widget", "w", a=["x"] * 200))
    assert ["Widget default/w" in each for each in fake_apiserver.unenforced] == [True]


def test_without_the_libraries_rules_and_patterns_are_not_enforced():
    body = with_field(pattern="a", **{"x-kubernetes-validations": [{"rule": "self == 'a'"}]})
    program = f"""if True:
        import sys
        sys.modules["re2"] = sys.modules["cel_expr_python"] = None
        from kcache.testing import FakeApiServer
        with FakeApiServer() as server:
            server.objects.create({body})
            server.objects.create({make("example.com/v1", "Widget", "w", a="b")})
            print(*server.unenforced)
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.count("`testing` extra is not installed") == 2, done.stderr


@pytest.mark.parametrize("path", ["pods/a/exec", "/api/v1/watch/pods"])
def test_what_is_not_modelled_says_so(wire, path):
    reply = wire.get(path)
    assert reply.status == 501 and "does not model" in reply["message"]


async def test_the_request_log(fake_apiserver, wire):
    log = fake_apiserver.requests
    fake_apiserver.objects.create(pod())
    wire.get("/api"), wire.get("/api/v1/pods", limit=5), wire.patch("pods/a/status", {"status": {}})
    assert [(r.verb, r.resource, r.namespace, r.status) for r in log] == [
        ("discovery", "", None, 200),
        ("list", "pods", None, 200),
        ("patch", "pods/status", "default", 200),
    ]
    assert (
        log.matching(resource=client.V1Pod) == log.matching(namespace=None, verb="list") == [log[1]]
    )
    assert log.matching(path="*/status") == log.matching(resource="po/status") == [log[2]]
    assert (log[1].query, log[2].json()) == ({"limit": "5"}, {"status": {}})
    assert log.matching(resource="widgets.example.com") == []
    assert await log.wait_for(method="get", count=2) == log[:2]
    with pytest.raises(TimeoutError, match="0 of 1 requests"):
        await log.wait_for(verb="watch", timeout=0)


def standalone(path, *arguments):
    command = [sys.executable, "-m", "kcache.testing", "--kubeconfig", path, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_running_alone(tmp_path):
    from kubernetes import client, config

    path = tmp_path / "new" / "kubeconfig"
    with standalone(path, "--load", "examples/node_drain_demo.yaml") as process:
        try:
            eventually(path.exists)
            with config.new_client_from_config(str(path)) as api:
                assert client.CoreV1Api(api).list_node().items
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.wait() == 0 and not path.exists()


def test_running_alone_spares_someones_kubeconfig(tmp_path):
    path = tmp_path / "config"
    path.write_text("users: [precious]")
    with standalone(path) as process:
        assert "name another path" in process.communicate()[0]
    assert (process.returncode, path.read_text()) == (1, "users: [precious]")

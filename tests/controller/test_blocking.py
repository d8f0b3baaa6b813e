"""The blocking fronts for the official client. What they front has tests of its own."""

import concurrent.futures
import contextlib
import importlib
import inspect
import signal
import subprocess
import sys
import threading
import time

import pytest
from kubernetes import client, config

import kcache
from kcache.kubernetes import ApiClient, drain
from kcache.kubernetes import controller as kc
from tests.controller.support import manifest
from tests.typed.test_objects import App, app

ME = {"field_manager": "me"}
QUICK = {"lease_duration": 120, "renew_deadline": 60, "retry_period": 0.02}


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def connect(server):
    configuration = client.Configuration()
    config.load_kube_config(str(server.kubeconfig), client_configuration=configuration)
    return ApiClient(configuration, discovery_cache=None)


@pytest.fixture(autouse=True)
def _no_leaked_threads():
    yield
    until(lambda: not any(each.name == "kcache worker" for each in threading.enumerate()))


@pytest.fixture
def api(fake_apiserver):
    with connect(fake_apiserver) as api:
        yield api


@contextlib.contextmanager
def running(front, *arguments):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(front.run, *arguments)
        try:
            yield outcome
        finally:
            if not outcome.done():
                front.stop()
                outcome.result()


@pytest.mark.parametrize("name", ["controller", "drain"])
def test_every_name_has_a_front_and_none_is_async(name):
    fronted, front = (
        importlib.import_module(f"{p}.{name}") for p in ("kcache", "kcache.kubernetes")
    )
    assert getattr(kcache.kubernetes, name) is front
    for each in fronted.__all__:
        theirs, ours = getattr(fronted, each), getattr(front, each)
        members = [m for m in dir(theirs) if inspect.isclass(theirs) and not m.startswith("_")]
        assert not any(
            map(inspect.iscoroutinefunction, [ours, *(getattr(ours, m) for m in members)])
        )


def test_the_helpers_give_the_official_models_and_errors(cluster):
    with connect(cluster) as api:
        core = client.CoreV1Api(api)
        namespace = core.create_namespace({"metadata": {"generateName": "test-"}}).metadata.name
        owner = core.create_namespaced_config_map(namespace, manifest("owner", namespace))
        wanted = client.V1ConfigMap(metadata=client.V1ObjectMeta(name="a"), data={"a": "😀\x85"})
        child = kc.apply(api, wanted, owner=owner, **ME)
        assert isinstance(child, client.V1ConfigMap)
        assert (child.data, child.metadata.owner_references[0].name) == (wanted.data, "owner")
        assert kc.read(api, client.V1ConfigMap, "a", namespace) == child
        with pytest.raises(kc.OwnershipError):
            kc.apply(api, manifest("owner", None), owner=child, **ME)
        with pytest.raises(client.ApiException, match="Invalid value") as refusal:
            kc.apply(api, manifest("A", namespace), **ME)
        assert refusal.value.status == 422
        kc.EventRecorder(api, "me").record(child, "Made", "a child")
        assert [each.reason for each in core.list_namespaced_event(namespace).items] == ["Made"]


def test_a_reconcile_reads_what_it_wrote_with_the_official_classes(fake_apiserver, api):
    def reconcile(key):
        if not seen:
            fake_apiserver.faults.hold_watches()
            client.CoreV1Api(api).patch_namespaced_config_map("a", "default", {"data": {"a": "1"}})
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        seen.append((controller.get(key).data, controller.read(key).data, blocked))

    fake_apiserver.objects.create(manifest("a"))
    seen, controller = [], kc.Controller(api, client.V1ConfigMap, reconcile)
    with controller, running(controller) as outcome:
        until(lambda: seen)
        assert (controller.ready, controller.clients) == (True, (api,))
    assert (seen[0], outcome.result()) == ((None, {"a": "1"}, set()), None)


def test_an_object_that_left_the_selector_is_cleaned_up(fake_apiserver, api):
    def reconcile(key):
        if item := controller.read(key):
            kc.finalize(api, item, "example.com/a", cleaned.append)

    objects, cleaned = fake_apiserver.objects, []
    objects.create(manifest("a", labels={"mine": "yes"}))
    controller = kc.Controller(api, "configmaps", reconcile, label_selector="mine")
    with running(controller):
        controller.wait_idle(60)
        objects.patch("cm", "a", body={"metadata": {"labels": None}})
        objects.delete("cm", "a")
        controller.wait_idle(60)
    assert ([each.metadata.name for each in cleaned], objects.list("cm")) == (["a"], [])


@pytest.mark.parametrize("closed", [False, True])
def test_a_former_leader_s_thread_cannot_write_through_the_client(fake_apiserver, api, closed):
    def reconcile(key):
        began.set()
        until(kc.is_stopped)
        if closed:
            api.close()
        with pytest.raises(kc.StoppedError):
            client.CoreV1Api(api).create_namespaced_secret("default", {"metadata": {"name": "a"}})
        refused.set()

    began, refused = threading.Event(), threading.Event()
    election = kc.LeaderElection(api, "lock", namespace="default", **QUICK)
    controller = kc.Controller(api, "namespaces", reconcile)
    with contextlib.suppress(kcache.UsageError), running(election, controller.run):
        assert began.wait(60)
        fake_apiserver.objects.patch("lease", "lock", body={"spec": {"holderIdentity": "other"}})
        assert refused.wait(60)
    assert not fake_apiserver.objects.list("secrets")


def test_ctrl_c_allows_the_grace_period_and_releases_the_lease(fake_apiserver, api):
    def reconcile(key):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        until(lambda: not controller.statistics().workers)
        kc.apply(api, manifest("finished"), **ME)

    controller = kc.Controller(api, "namespaces", reconcile, grace=600)
    with pytest.raises(KeyboardInterrupt):
        kc.LeaderElection(api, "lock", namespace="default", **QUICK).run(controller.run)
    assert fake_apiserver.objects.get("cm", "finished")
    assert not fake_apiserver.objects.get("lease", "lock")["spec"]["holderIdentity"]


def test_a_stop_that_comes_first_ends_only_the_next_run(api):
    election = kc.LeaderElection(api, "lock", namespace="default")
    election.stop()
    assert [election.run(lambda: "led") for _ in range(2)] == [None, "led"]


def test_a_queue_needs_no_client():
    queue = kc.WorkQueue(first_backoff=0.01)
    queue.add("a", after=0.01)
    queue.done(queue.get(), retry=True)
    assert (queue.get(), queue.statistics().retries) == ("a", 1)


def test_mistakes_are_named(api):
    async def reconcile(key): ...

    with pytest.raises(TypeError, match="plain function"):
        kc.Controller(api, "pods", reconcile)
    with (
        client.ApiClient() as stock,
        pytest.raises(TypeError, match=r"kcache\.kubernetes\.ApiClient"),
    ):
        drain.Drainer(stock)
    with pytest.raises(kcache.UnknownResourceError):
        kc.Controller(api, "podz", print).run()
    with pytest.raises(TypeError, match="separate arguments"):
        kc.run_controllers([])


def test_a_drain_blocks_and_its_handler_may_use_the_client(fake_apiserver, api):
    def on_event(event):
        seen.append((event.type, client.CoreV1Api(api).read_node("n").spec.unschedulable))

    seen, objects = [], fake_apiserver.objects
    objects.create(manifest("n", None, kind="Node"))
    spec = {"nodeName": "n", "containers": [{"name": "a", "image": "a"}]}
    objects.create(manifest("a", kind="Pod") | {"spec": spec})
    fake_apiserver.simulate()
    with pytest.raises(drain.DrainError, match="default/a"):
        drain.Drainer(api).drain("n")
    with drain.Drainer(api, allow_unmanaged=True) as drainer:
        assert drainer.drain("n", on_event=on_event).node == "n"
        assert (seen[-1], objects.list("pods")) == (("drained", True), [])
        assert list(drainer.drain_many(drainer.find_nodes("n"))) == ["n"]
        assert (drainer.uncordon("n"), drainer.cordon("n")) == (True, True)


def test_a_lister_of_a_class_leaves_invalid_objects_out(fake_apiserver, api):
    fake_apiserver.objects.load(App)
    for name in "bad", "good":
        fake_apiserver.objects.create(app(name, name))
    with api.lister(App) as apps, apps.events() as events:
        good = apps.get("good", "default")
        assert apps.list() == list(apps.by_key.values()) == [next(events).object] == [good]
    assert good == kc.read(api, App, "good", "default")


OUTLIVING = """
import sys, time
from kubernetes import config
from kcache.kubernetes import ApiClient, controller as kc

config.load_kube_config(sys.argv[1])
with ApiClient(discovery_cache=None) as api:
    timing = {"lease_duration": 61, "renew_deadline": 60, "retry_period": 0.05}
    election = kc.LeaderElection(api, "lock", namespace="default", **timing)
    controller = kc.Controller(api, "ns", lambda key: print("began", flush=True) or time.sleep(600))
    kc.run_controllers(controller, election=election, port=0, host="127.0.0.1")
"""


def test_a_thread_that_outlives_the_lease_ends_with_the_process(fake_apiserver):
    command = [sys.executable, "-c", OUTLIVING, fake_apiserver.kubeconfig]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            assert process.stdout.readline() == "began\n"
            fake_apiserver.objects.patch("lease", "lock", body={"spec": {"holderIdentity": "b"}})
            errors = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert (process.returncode, "a thread of its work runs on" in errors) == (1, True), errors

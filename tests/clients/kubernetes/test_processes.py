"""Whole programs: their imports, Ctrl-C, exit, fork and gevent."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.clients.kubernetes.support import until

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")

START = """
import os, sys, threading, time
from kubernetes import client, config, watch
import kcache.kubernetes

config.load_kube_config()
options = {"cache": ["configmaps"], "discovery_cache": None}
if sys.argv[1] == "installed":
    kcache.install(**options)
    api, statistics = client.ApiClient(), kcache.statistics
else:
    api = kcache.kubernetes.ApiClient(**options)
    statistics = api.statistics
v1 = client.CoreV1Api(api)

def value():
    return v1.read_namespaced_config_map("a", "default").data["v"]

def write(value):
    v1.patch_namespaced_config_map("a", "default", {"data": {"v": value}})

def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
"""

# Each byte on stdin asks for one signal. It is sent once the main thread stands still, since Python
# handles a signal that comes just before a thread blocks only when that thread wakes.
SIGNALLER = """
import os, signal, sys, threading, time

def place():
    frame = sys._current_frames()[threading.main_thread().ident]
    return frame, frame.f_lasti

def signal_waits():
    while number := os.read(0, 1):
        before = None
        while before != (before := place()):
            time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, number[0])

signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=signal_waits, daemon=True).start()
"""

# Each child writes a value, which the parent can learn of only from the watch that it had before.
FORK = """
import multiprocessing, warnings
warnings.filterwarnings("ignore", ".*use of fork")

def child(name):
    assert statistics().hits == 0
    write(name)
    until(lambda: value() == name and statistics().hits)
    if by_key is not None:
        until(lambda: by_key["default/a"].data["v"] == name)
    if name == "closes":
        inherited.close()
        api.close()
        kcache.uninstall()

def keep_busy():
    while not done:
        value()
        time.sleep(0)

by_key = api.lister("configmaps").by_key if hasattr(api, "lister") else None
value()
inherited = v1.list_namespaced_config_map("default", watch=True, _preload_content=False)
done, busy = False, threading.Thread(target=keep_busy, daemon=True)
busy.start()
for name in ("closes", "exits", "closes"):
    process = multiprocessing.get_context("fork").Process(target=child, args=[name])
    process.start()
    process.join(60)
    assert process.exitcode == 0
    until(lambda: value() == name)
done = True
busy.join()
[cache] = statistics().informers
assert (cache.lists, cache.errors) == (1, 0), cache
assert statistics().live_reads.keys() <= {"child", "sibling"}, statistics().live_reads
"""


@pytest.fixture(params=["explicit", "installed"])
def start(request, server):
    started = []

    def start(program, before=""):
        script = before + START + textwrap.dedent(program)
        process = subprocess.Popen(
            [sys.executable, "-c", script, request.param],
            env=os.environ | {"KUBECONFIG": str(server.kubeconfig)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        with process:
            process.kill()


def signal_its_wait(process, number):
    os.write(process.stdin.fileno(), bytes([number]))


def assert_ends_quietly(process):
    assert process.communicate(timeout=120)[1] == ""
    assert process.returncode == 0


def test_exit_is_quiet_with_all_left_open(start, server):
    server.faults.hang(resource="secrets")
    program = """
        events = watch.Watch().stream(v1.list_namespaced_config_map, "default")
        next(events)
        if hasattr(api, "informer"):
            api.informer("secrets")
            handling = threading.Event()
            informer = api.informer("configmaps")
            informer.add_handler(on_add=lambda _: handling.set() or time.sleep(600))
            handling.wait()
            busy = lambda _: [value() for _ in range(100)]
            informer.add_handler(on_update=busy, resync=0.001)
            until(lambda: statistics().hits > 200)
        assert value() == "0" and statistics().hits

        class Last:
            def __del__(self, api=api):
                api.close()

        last = Last()
        assert not "kubernetes_asyncio" in sys.modules
    """
    assert_ends_quietly(start(program))


def test_ctrl_c_interrupts_every_wait_and_leaves_the_client_usable(start, server):
    syncing = server.faults.hang(resource="configmaps")
    server.faults.hang(resource="nodes")
    server.faults.respond(429, headers={"Retry-After": "30"}, resource="pods", times=None)
    program = """
        def follow():
            for event in watch.Watch().stream(v1.list_namespaced_config_map, "default"):
                print(event["type"], flush=True)

        for wait in (value, v1.list_node, v1.list_pod_for_all_namespaces, follow):
            try:
                print("calling", flush=True)
                wait()
            except KeyboardInterrupt:
                print("interrupted", flush=True)
        write("1")
        assert value() == "1"
    """
    process = start(program, SIGNALLER)
    for resource in ("configmaps", "nodes", "pods", None):
        assert process.stdout.readline() == "calling\n"
        if resource:
            until(lambda: server.requests.matching(resource=resource))  # noqa: B023
        else:
            syncing.lift()
            assert process.stdout.readline() == "ADDED\n"
        signal_its_wait(process, signal.SIGINT)
        assert process.stdout.readline() == "interrupted\n"
    assert_ends_quietly(process)


@pytest.mark.parametrize("arguments", ["number, frame", "*arguments"])
def test_a_signal_handler_ends_a_call_with_any_exception(start, server, arguments):
    server.faults.hang(resource="configmaps")
    server.faults.hang(resource="nodes", times=1)
    program = f"""
        def give_up({arguments}):
            raise RuntimeError("time is up")

        signal.signal(signal.SIGUSR1, give_up)
        for wait in (v1.list_node, value):
            try:
                print("calling", flush=True)
                wait()
                print("returned", flush=True)
            except RuntimeError as error:
                print(error, flush=True)
    """
    process = start(program, SIGNALLER)
    for resource in ("nodes", "configmaps"):
        assert process.stdout.readline() == "calling\n"
        until(lambda: server.requests.matching(resource=resource))  # noqa: B023
        signal_its_wait(process, signal.SIGUSR1)
        assert process.stdout.readline() == "time is up\n"
    assert_ends_quietly(process)


def test_a_forked_child_starts_afresh_and_does_its_parent_no_harm(start):
    assert_ends_quietly(start(FORK))


def test_greenlets_share_the_cache_and_survive_a_fork(start):
    program = """
        import gevent
        def work(number):
            v1.patch_namespaced_config_map("a", "default", {"data": {f"k{number}": ""}})
            return f"k{number}" in v1.read_namespaced_config_map("a", "default").data
        value()
        assert all(each.get() for each in [gevent.spawn(work, number) for number in range(8)])
        api.wait_caught_up() if hasattr(api, "lister") else None
        before = statistics().hits
        if (pid := os.fork()) == 0:
            write("child")
            until(lambda: value() == "child" and statistics().hits > 20)
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
        until(lambda: value() == "child" and statistics().hits > before)
        [cache] = statistics().informers
        assert (cache.lists, cache.errors) == (1, 0) and statistics().hits > before
    """
    assert_ends_quietly(start(program, "from gevent import monkey; monkey.patch_all()"))


def test_a_signal_handler_may_call_the_api_wherever_it_lands(start):
    program = """
        import queue, random, signal, traceback
        beats = 0

        def beat(number, frame):
            global beats
            # urllib3's pool holds a lock there, which stops the stock client too.
            if all(f.f_code.co_filename != queue.__file__ for f, _ in traceback.walk_stack(frame)):
                write(str(beats))
                assert value() == str(beats)
                beats += 1
            if beats < 60:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0001, 0.005))

        value(), write("first")
        signal.signal(signal.SIGALRM, beat)
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        while beats < 60:
            value()
            v1.list_node(_preload_content=False).read()
    """
    assert_ends_quietly(start(program))


def test_no_thread_of_kcaches_takes_a_signal_or_can_be_joined(start):
    program = """
        import signal
        value()
        assert threading.enumerate() == [threading.main_thread()] and statistics().hits
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)
        value()
        assert signal.sigwait([signal.SIGTERM]) == signal.SIGTERM
        assert signal.pthread_sigmask(signal.SIG_BLOCK, []) == {signal.SIGTERM}
    """
    assert_ends_quietly(start(program))


def test_a_child_that_is_forked_while_the_first_cache_starts_is_served(start):
    program = """
        import warnings
        warnings.filterwarnings("ignore", ".*use of fork")
        first = threading.Thread(target=statistics if hasattr(api, "lister") else v1.list_node)
        first.start()
        until(lambda: "aiohttp" in sys.modules)
        if (pid := os.fork()) == 0:
            os._exit(not (value() == "0" and statistics().hits))
        assert os.waitpid(pid, 0)[1] == 0
    """
    assert_ends_quietly(start(program))


def test_waits_end_while_time_is_frozen(start, server):
    program = """
        import freezegun, json
        raw = {"namespace": "default", "name": "a", "_preload_content": False}
        read = lambda: json.loads(v1.read_namespaced_config_map(**raw).data)["data"]["v"]
        patch = lambda v: v1.patch_namespaced_config_map(body={"data": {"v": v}}, **raw)
        patch(read())
        print(flush=True), input()
        with freezegun.freeze_time("2020-01-01", ignore=["kubernetes"]):
            patch("1")
            assert read() == "1"
    """
    process = start(program)
    process.stdout.readline()
    server.faults.silence_watches()
    process.stdin.write("\n")
    assert_ends_quietly(process)


def test_a_finalizer_that_runs_on_kcaches_thread_may_call_the_api(start):
    program = """
        from kcache.host.host import Host
        seen = [value()]
        Host.current().post(lambda: seen.append(value()))
        until(lambda: seen == ["0", "0"])
    """
    assert_ends_quietly(start(program))

"""`kcache run` as a process: what its command sees, and how both end."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kcache.processes.folder import runtime_folder

KCACHE = [sys.executable, "-m", "kcache"]
POLL = """
import asyncio, os, sys
from kubernetes import client, config
from kubernetes_asyncio import client as aio, config as aio_config
def poll():
    return [client.CoreV1Api().list_namespace().items[0].metadata.name for _ in range(25)]
async def poll_async():
    async with aio.ApiClient() as api:
        v1 = aio.CoreV1Api(api)
        return [(await v1.list_namespace()).items[0].metadata.name for _ in range(25)]
"""


@pytest.fixture
def run(fake_apiserver):
    def run(*words, **variables):
        environment = os.environ | {"KUBECONFIG": str(fake_apiserver.kubeconfig)} | variables
        command = [*KCACHE, "run", *words]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)

    return run


def lists(server):
    return len(server.requests.matching(verb="list", resource="namespaces"))


@pytest.mark.slow
def test_a_tree_shares_one_cache_and_one_report(run, fake_apiserver, tmp_path):
    config = json.loads(fake_apiserver.kubeconfig.read_text()) | {"current-context": "alice"}
    (kubeconfig := tmp_path / "kubeconfig").write_text(json.dumps(config))
    code = f"""{POLL}
config.load_kube_config()
for _ in range(4):
    if not os.fork():
        os._exit(poll() != ["default"] * 25)
    assert os.wait()[1] == 0
"""
    done = run(
        "--context",
        "admin",
        "--",
        sys.executable,
        "-c",
        code,
        KCACHE_REPORT="1",
        KUBECONFIG=str(kubeconfig),
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("kcache:") == 1
    assert " of 100 reads" in done.stderr
    assert lists(fake_apiserver) < 20
    assert {each.user for each in fake_apiserver.requests} == {"admin"}
    assert not list(Path(runtime_folder()).glob("run-*"))


def test_status_shows_the_proxy_once_with_its_mode(run):
    done = run("--", *KCACHE, "status", "-o", "json", KCACHE="shadow")
    (process,) = json.loads(done.stdout)["processes"]
    assert (process["program"], process["mode"]) == ("kcache", "run, shadow")


def test_clients_with_the_pods_own_configuration_are_led_to_the_proxy(control_plane, tmp_path):
    admin = control_plane.configuration_for("admin")
    (tmp_path / "token").write_text(admin.api_key["BearerToken"].split()[1])
    (tmp_path / "sitecustomize.py").write_text(f"""if True:
        from kubernetes_asyncio.config import incluster_config as pod
        pod.SERVICE_TOKEN_FILENAME = {str(tmp_path / "token")!r}
        pod.SERVICE_CERT_FILENAME = {str(admin.ssl_ca_cert)!r}
    """)
    code = f"""{POLL}
import kcache
from kubernetes_asyncio.config import incluster_config as pod
config.incluster_config.InClusterConfigLoader(pod.SERVICE_TOKEN_FILENAME, pod.SERVICE_CERT_FILENAME).load_and_set()
aio_config.load_incluster_config()
assert poll() == asyncio.run(poll_async()) == ["default"] * 25
assert kcache.statistics().requests.total == 0
"""  # noqa: E501
    host, port = admin.host.removeprefix("https://").split(":")
    pod = {"KUBERNETES_SERVICE_HOST": host, "KUBERNETES_SERVICE_PORT": port}
    environment = os.environ | pod | {"PYTHONPATH": str(tmp_path), "KCACHE_REPORT": "1"}
    command = [*KCACHE, "run", "--", sys.executable, "-c", code]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    assert " of 50 reads" in done.stderr


def test_kubectl_works_as_before_and_its_loop_is_cached(control_plane):
    script = """set -e
        k create configmap through-the-proxy --from-literal=n=0 >&2
        for n in 1 2 3 4 5 6 7 8; do k get configmap through-the-proxy -o 'jsonpath={.data.n}'; done
        k patch configmap through-the-proxy --patch '{"data": {"n": "1"}}' >&2
        k get configmap through-the-proxy -o 'jsonpath={.data.n}'
        k get configmap through-the-proxy >&2
        k --context alice config view --minify -o 'jsonpath= {.clusters[0].cluster.server} '
        k delete configmap through-the-proxy >&2
        "$0" -m kcache status -o json
    """
    shell = ["sh", "-c", f'k() {{ {control_plane.kubectl} "$@"; }}; {script}', sys.executable]
    command = [*KCACHE, "run", "--kubeconfig", str(control_plane.kubeconfig), "--", *shell]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    values, server, status = done.stdout.split(" ", 2)
    assert (values, server) == ("000000001", control_plane.configuration.host)
    assert json.loads(status)["totals"]["resources"]["configmaps"]["hits"] > 0


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["--", "sh", "-c", "exit 7"], 7, ""),
        (["--", "sh", "-c", "kill -KILL $$"], -signal.SIGKILL, ""),
        (["--", "no-such-command"], 127, "cannot run no-such-command"),
        (["true"], 125, "usage: kcache run"),
        (["--context", "absent", "--", "true"], 125, "absent"),
    ],
)
def test_the_exit_status(run, words, status, said):
    done = run(*words)
    assert (done.returncode, done.stderr.count("\n")) == (status, bool(said))
    assert said in done.stderr


def test_signals_and_input_pass_through(fake_apiserver):
    script = 'trap "echo got; exit 3" TERM; read line; echo "$line"; while :; do sleep 0.05; done'
    options = ["--kubeconfig", str(fake_apiserver.kubeconfig), "--", "sh", "-c", script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*KCACHE, "run", *options], **pipes) as process:
        print("hello", file=process.stdin, flush=True)
        assert process.stdout.readline() == "hello\n"
        process.terminate()
        assert (process.stdout.read(), process.wait()) == ("got\n", 3)


def test_in_a_terminal_each_interrupt_arrives_once(fake_apiserver):
    code = """if True:
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        print("ready", flush=True)
        while (got := signal.sigwaitinfo([2, 15])).si_signo == signal.SIGINT:
            print("from the terminal" if got.si_code > 0 else "from a process", flush=True)
    """
    options = ["--kubeconfig", str(fake_apiserver.kubeconfig), "--", sys.executable, "-c", code]
    login = """if True:
        import os, sys
        os.login_tty(os.dup(0))
        os.dup2(int(sys.argv[1]), 1)
        os.execv(sys.argv[2], sys.argv[2:])
    """
    (keyboard, terminal), (output, into) = os.openpty(), os.pipe()
    command = [sys.executable, "-c", login, str(into), *KCACHE, "run", *options]
    with (
        subprocess.Popen(command, stdin=terminal, pass_fds=[into]) as process,
        open(output) as said,
    ):
        os.close(into)
        assert said.readline() == "ready\n"
        # In the other order, the proxy might still have the first pending, and the two would merge.
        process.send_signal(signal.SIGINT)
        assert said.readline() == "from a process\n"
        os.write(keyboard, b"\x03")
        assert said.readline() == "from the terminal\n"
        process.terminate()
        assert (said.read(), process.wait()) == ("", 0)
    os.close(keyboard)
    os.close(terminal)

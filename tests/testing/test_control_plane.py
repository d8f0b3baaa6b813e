import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from kcache.testing import ControlPlane, ControlPlaneError
from kcache.testing.programs import find_etcd, find_programs, reports_progress
from tests.conformance.samples import budget
from tests.conformance.wire import Wire, eventually

# Counts its runs, and puts the programs in place one by one.
INSTALLER = """#!/bin/sh
echo run >> "$0.runs"
mkdir -p "$5/bin" && touch "$5/bin/kube-apiserver"
[ -e "$0.fail" ] && { echo "no such package" >&2; exit 1; }
sleep 0.1 && touch "$5/bin/etcd"
"""


@pytest.fixture
def bare(monkeypatch, tmp_path):
    """A machine with no control plane installed."""
    for name in ("KUBEBUILDER_ASSETS", "KCACHE_K8S_VERSION", "KCACHE_ETCD"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("KCACHE_CONTROL_PLANE_DIR", str(tmp_path / "installed"))
    return tmp_path


@pytest.fixture
def installer(bare, monkeypatch):
    path = bare / "micromamba"
    path.write_text(INSTALLER)
    path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{bare}{os.pathsep}{os.environ['PATH']}")
    return path


def is_listening(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urlsplit(url).port)) == 0


def test_missing_programs_are_an_error_that_says_what_to_do(bare, monkeypatch):
    monkeypatch.setenv("PATH", str(bare))
    with pytest.raises(ControlPlaneError, match=r"micromamba on PATH.*KUBEBUILDER_ASSETS"):
        ControlPlane().start()
    monkeypatch.setenv("KUBEBUILDER_ASSETS", str(bare))
    with pytest.raises(ControlPlaneError, match="holds no program named etcd"):
        ControlPlane().start()
    with pytest.raises(ControlPlaneError, match="not a Kubernetes version"):
        ControlPlane(version="../1").start()


@pytest.mark.parametrize(
    ("version", "is_current"), [("3.4.16", False), ("3.5.9", False), ("3.5.16", True)]
)
def test_another_etcd_can_be_chosen(bare, monkeypatch, version, is_current):
    (other := bare / "other").write_text(f"#!/bin/sh\necho etcd Version: {version}\n")
    other.chmod(0o755)
    assert reports_progress(find_etcd(other, bare)) is is_current
    monkeypatch.setenv("KCACHE_ETCD", str(other))
    assert find_etcd(None, bare) == other
    with pytest.raises(ControlPlaneError, match="is a folder"):
        find_etcd(bare, bare)


def test_concurrent_users_share_one_whole_installation(installer):
    def is_whole(_):
        return (find_programs("1.0.0") / "etcd").exists()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_whole, range(4)))
    assert Path(f"{installer}.runs").read_text() == "run\n"


def test_a_failed_installation_is_reported_and_later_redone(installer):
    Path(f"{installer}.fail").touch()
    with pytest.raises(ControlPlaneError, match="no such package"):
        find_programs("1.0.0")
    Path(f"{installer}.fail").unlink()
    assert (find_programs("1.0.0") / "etcd").exists()


@pytest.mark.real
def test_a_bad_flag_is_reported_from_the_log():
    with pytest.raises(ControlPlaneError, match="unknown flag: --nonsense"):
        ControlPlane(apiserver_flags=["--nonsense"]).start()


@pytest.mark.real
async def test_controllers_run_and_the_apiserver_can_be_stopped():
    async with ControlPlane(controllers=["disruption"]) as plane:
        wire, etcd = Wire(plane.configuration, "default"), plane.etcd_url
        assert wire.post("poddisruptionbudgets", budget()).ok
        eventually(lambda: wire.get("poddisruptionbudgets/a")["status"].get("observedGeneration"))
        plane.stop_apiserver()
        assert (is_listening(plane.url), is_listening(etcd)) == (False, True)
    assert not is_listening(etcd)


@pytest.mark.real
def test_nothing_outlives_a_killed_test_process():
    script = (
        "from kcache.testing import ControlPlane; plane = ControlPlane(); plane.start();"
        "print(plane.url, plane.etcd_url, plane.kubeconfig, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as process:
        apiserver, etcd, kubeconfig = process.stdout.readline().split()
        assert is_listening(apiserver)
        process.kill()
    eventually(lambda: not (is_listening(apiserver) or is_listening(etcd)))
    assert not Path(kubeconfig).exists()

"""The plugin, in a project of a user's own."""

import subprocess
import sys

import pytest

SUITE = """
import pytest
from kubernetes_asyncio import client

from kcache.testing import FakeApiServer

pytestmark = pytest.mark.fake_apiserver(allow_unenforced=True)
POD = "{apiVersion: v1, kind: Pod, metadata: {name: a}, spec: {containers: [{name: c, image: i}]}}"


def test_synchronous(fake_apiserver):
    assert isinstance(fake_apiserver, FakeApiServer)
    fake_apiserver.objects.load(POD)
    assert len(fake_apiserver.objects.list("pods")) == 1


@pytest.mark.fake_apiserver(history=5)
def test_options_only_for_the_fake(fake_apiserver):
    assert fake_apiserver.objects.list("pods") == []


@pytest.mark.asyncio
@pytest.mark.kcache_client(cache=[client.V1Pod])
async def test_caught_up(fake_apiserver, kcache_client):
    pods = await kcache_client.lister(client.V1Pod)
    fake_apiserver.requests.clear()
    with fake_apiserver.faults.delay_watches(0.05):
        fake_apiserver.objects.load(POD)
        await kcache_client.wait_caught_up()
    assert pods.get("a", "default")
    assert len((await client.CoreV1Api(kcache_client).list_namespaced_pod("default")).items) == 1
    assert not fake_apiserver.requests.matching(verb="list", resource="pods")
"""

UNUSED = """
import sys

def test_nothing_heavy_was_imported():
    assert not {"aiohttp", "kubernetes_asyncio", "msgspec", "yaml"} & sys.modules.keys()
    assert "kcache.testing.plugin" in sys.modules
"""


def run_pytest(folder, source, *arguments):
    (folder / "test_user.py").write_text(source)
    (folder / "pytest.ini").write_text("[pytest]\naddopts = --strict-markers\n")
    command = [sys.executable, "-m", "pytest", "-q", *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("arguments", [["--asyncio-mode=strict"], ["--asyncio-mode=auto", "-n2"]])
def test_a_users_suite(tmp_path, arguments):
    assert "3 passed" in run_pytest(tmp_path, SUITE, *arguments)


@pytest.mark.real
def test_the_same_suite_on_a_real_control_plane(tmp_path):
    assert "2 passed, 1 skipped" in run_pytest(tmp_path, SUITE, "--kcache-real")


@pytest.mark.real
def test_the_example_on_a_real_control_plane():
    command = [sys.executable, "-m", "pytest", "-q", "--kcache-real", "examples/test_operator.py"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "4 passed, 1 skipped" in result.stdout, result.stdout


def test_it_costs_nothing_when_unused_and_needs_no_pytest_asyncio(tmp_path):
    (tmp_path / "pytest_asyncio.py").write_text("raise ImportError")
    assert "1 passed" in run_pytest(tmp_path, UNUSED, "-p", "no:asyncio")

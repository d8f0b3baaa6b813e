import asyncio
import re
import subprocess
import sys
from pathlib import Path

import pytest

from examples.greeter import Greeting
from kcache.controller import find_condition
from kcache.testing import ControlPlane
from kcache.testing.proxy import ProxyServer

ROOT = Path(__file__).parents[2]
ROLE = ROOT / "examples/greeter-role.yaml"
EXAMPLES = [f"examples/{name}.py" for name in ("greeter", "test_operator", "greeter_blocking")]


def run(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", *arguments], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_tutorial_shows_the_whole_of_the_examples_that_are_tested():
    page = (ROOT / "docs/operator-tutorial.md").read_text()
    shown = "\n\n".join(re.findall(r"```python\n(.*?)```", page, re.S))
    files = [(ROOT / name).read_text() for name in EXAMPLES]
    assert shown == "\n\n".join(text.partition('"""\n\n')[2] for text in files)


def test_its_role_is_what_its_tests_write(tmp_path):
    run("pytest", "examples/test_operator.py", f"--kcache-write-role={tmp_path / ROLE.name}")
    assert (tmp_path / ROLE.name).read_text() == ROLE.read_text()


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.real)])
def server(request):
    if request.param == "fake":
        yield request.getfixturevalue("fake_apiserver")
        return
    flags = ["--enable-admission-plugins=OwnerReferencesPermissionEnforcement"]
    with ControlPlane(apiserver_flags=flags) as plane, ProxyServer(plane, pytest.fail) as server:
        yield server


@pytest.mark.parametrize("program", ["greeter", "greeter_blocking"])
async def test_the_program_runs_under_its_role(server, program, monkeypatch):
    def is_ready(wanted):
        return lambda item: (find_condition(item, "Ready") or {})["status"] == wanted

    objects = server.objects
    server.restrict_to(ROLE)
    objects.load(Greeting)
    objects.create(Greeting(metadata={"name": "hello"}, spec={"who": "world"}))
    monkeypatch.setenv("KUBECONFIG", str(server.kubeconfig))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", f"examples.{program}", cwd=ROOT, **pipes
    )
    try:
        await objects.wait_for(Greeting, "hello", until=is_ready("False"), timeout=120)
        status = {"replicas": 1, "readyReplicas": 1, "availableReplicas": 1}
        objects.patch("deploy", "hello", body={"status": status}, subresource="status")
        await objects.wait_for(Greeting, "hello", until=is_ready("True"), timeout=60)
        objects.delete(Greeting, "hello")
        await objects.wait_gone(Greeting, "hello", timeout=60)
    finally:
        if process.returncode is None:
            process.terminate()
        output, errors = await process.communicate()
        print(errors.decode())
    assert (process.returncode, output) == (0, b"Goodbye, world!\n")
    assert not objects.get("lease", "greeter")["spec"]["holderIdentity"]
    assert {each.user for each in server.requests} == {"alice"}
    assert not [each for each in server.requests if each.status == 403]

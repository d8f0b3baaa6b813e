"""Exec plugins: what they are told, when they run, and what happens when they fail."""

import asyncio
import copy
import os
import subprocess
import sys

import pytest
from kubernetes_asyncio.client import CoreV1Api
from kubernetes_asyncio.client.exceptions import ApiException

from kcache import ApiClient, ConfigurationError, load_configuration
from tests.config.support import (
    EXEC_V1,
    SECRET,
    SERVER,
    credential_headers,
    encoded,
    kubeconfig,
    whoami,
    whole_report,
    write,
)
from tests.support import until


async def token(configuration):
    return (await credential_headers(configuration))["authorization"].removeprefix("Bearer ")


async def test_command_arguments_and_environment(tmp_path, monkeypatch, plugin):
    monkeypatch.setenv("INHERITED", "outer")
    monkeypatch.setenv("REPLACED", "outer")
    plugin.gives(token="X")
    plugin.does('sed "s/X/$1,$2,$INHERITED,$REPLACED/" output')
    fields = {"args": ["a b", "$c"], "env": [{"name": "REPLACED", "value": "inner"}]}
    relative = kubeconfig(user=plugin.user(command="../bin/plugin", **fields))
    loaded = await load_configuration(write(tmp_path / "kube/config", relative))
    assert await token(loaded) == "a b,$c,outer,inner"
    assert plugin.request["spec"] == {"interactive": False}

    monkeypatch.setenv("PATH", f"{plugin.folder}{os.pathsep}{os.environ['PATH']}")
    loaded = await load_configuration(kubeconfig(user=plugin.user(command="plugin")))
    assert await token(loaded) == ",,outer,outer"


async def test_the_command_is_looked_up_in_our_path_and_not_in_its_own(plugin, monkeypatch):
    own = f"{os.environ['PATH']}{os.pathsep}/its/own"
    monkeypatch.setenv("PATH", str(plugin.folder), prepend=os.pathsep)
    plugin.gives(token="X")
    plugin.does('sed "s|X|${PATH##*:}|" output')
    user = plugin.user(command="plugin", env=[{"name": "PATH", "value": own}])
    assert await token(await load_configuration(kubeconfig(user=user))) == "/its/own"


@pytest.mark.parametrize(
    "output",
    [
        {"apiVersion": EXEC_V1, "status": {"token": "t"}},
        f"apiVersion: {EXEC_V1}\nkind: ExecCredential\nstatus: {{token: t}}",
        f"---\napiVersion: {EXEC_V1}\nstatus:\n  token: t\n"
        "  expirationTimestamp: 2999-01-01T00:00:00.123456789Z\n",
    ],
)
async def test_output_in_any_form_that_kubectl_takes(plugin, output):
    plugin.prints(output)
    assert await token(await load_configuration(kubeconfig(user=plugin.user()))) == "t"


async def test_cluster_information(plugin, authority):
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": 1}}
    cluster = {"certificate-authority": authority.certificate, "extensions": [extension]}
    await load_configuration(kubeconfig(cluster, plugin.user(provideClusterInfo=True)))
    assert plugin.request["spec"]["cluster"] == {
        "server": SERVER,
        "certificate-authority-data": encoded(authority.certificate),
        "config": {"audience": 1},
    }


@pytest.mark.parametrize("mode", ["Never", "IfAvailable", "Always", None])
async def test_interactive_modes_at_a_terminal(monkeypatch, plugin, capfd, mode):
    monkeypatch.setattr("kcache.config.process.is_terminal", lambda _: True)
    plugin.does("echo 'Open this page' >&2; cat output")
    await load_configuration(kubeconfig(user=plugin.user(interactiveMode=mode)))
    assert plugin.request["spec"]["interactive"] is (mode != "Never")
    assert "Open this page" in capfd.readouterr().err


async def test_not_run_for_a_user_who_has_a_token(plugin):
    loaded = await load_configuration(kubeconfig(user=plugin.user() | {"token": "static"}))
    assert (await token(loaded), plugin.runs) == ("static", 0)


async def test_renewed_before_expiry_while_callers_go_on(plugin, clock):
    plugin.gives(token="first", expires=clock.now + 900)
    loaded = await load_configuration(kubeconfig(user=plugin.user()))
    clock.now += 839
    assert (await token(loaded), plugin.runs) == ("first", 1)
    plugin.gives(token="second", expires=clock.now + 900)
    clock.now += 2
    with plugin.held():
        assert await token(loaded) == "first"
        await until(lambda: plugin.runs == 2)
        assert await token(loaded) == "first"
    clock.now += 60
    assert (await token(loaded), plugin.runs) == ("second", 2)


async def test_one_run_serves_all_callers_copies_and_threads_though_some_cancel(plugin, clock):
    plugin.gives(token="first", expires=clock.now + 900)
    loaded = await load_configuration(kubeconfig(user=plugin.user()))
    clock.now += 900
    plugin.gives(token="second")
    with plugin.held():
        callers = [asyncio.create_task(token(copy.deepcopy(loaded))) for _ in range(50)]
        callers.append(asyncio.create_task(asyncio.to_thread(asyncio.run, token(loaded))))
        await until(lambda: plugin.runs == 2)
        for caller in callers[:10]:
            caller.cancel()
        await asyncio.wait(callers[:10])
    assert set(await asyncio.gather(*callers[10:])) == {"second"}
    assert plugin.runs == 2


async def test_a_401_costs_one_run_for_all_callers(plugin, witness):
    plugin.counts()
    async with ApiClient(await load_configuration(witness.kubeconfig(plugin.user()))) as api:
        for run in (2, 3):
            witness.rejected.add(f"run-{run - 1}")
            answers = await asyncio.gather(*(whoami(api) for _ in range(20)))
            assert {(a["status"], a["token"]) for a in answers} == {(200, f"run-{run}")}
            assert plugin.runs == run


@pytest.mark.parametrize(("new_each_time", "runs"), [(True, 6), (False, 2)])
async def test_a_server_that_rejects_everything_causes_few_runs(
    plugin, witness, clock, new_each_time, runs
):
    if new_each_time:
        plugin.counts()
    witness.rejected.add("everyone")
    async with ApiClient(await load_configuration(witness.kubeconfig(plugin.user()))) as api:
        for _ in range(20):
            with pytest.raises(ApiException) as caught:
                await CoreV1Api(api).read_namespace("a")
            assert caught.value.status == 401
        assert plugin.runs == runs
        clock.now += 30
        await whoami(api)
        assert plugin.runs == runs + 1


async def test_a_failed_renewal_is_never_anonymous_and_backs_off(plugin, witness, clock):
    plugin.gives(token="first", expires=clock.now + 900)
    async with ApiClient(await load_configuration(witness.kubeconfig(plugin.user()))) as api:
        plugin.does("echo 'Please log in again' >&2; exit 3")
        clock.now += 900
        for second in range(1, 17):
            with pytest.raises(ConfigurationError, match=r"user 'main'.*exit status 3"):
                await whoami(api)
            assert plugin.runs == 1 + second.bit_length()  # After 0, 1, 3, 7 and 15 seconds.
            clock.now += 1
        assert witness.seen == []
        plugin.gives(token="second")
        clock.now += 30
        assert (await whoami(api))["token"] == "second"


async def test_an_unexpired_token_outlasts_a_failed_renewal(plugin, witness, clock, caplog):
    plugin.gives(token="first", expires=clock.now + 900)
    async with ApiClient(await load_configuration(witness.kubeconfig(plugin.user()))) as api:
        plugin.does("exit 1")
        clock.now += 850
        await whoami(api)
        await until(lambda: "cannot renew" in caplog.text)
        assert (await whoami(api))["token"] == "first"
        witness.rejected.add("first")
        with pytest.raises(ConfigurationError, match="exit status 1"):
            await whoami(api)
        assert plugin.runs == 2


async def test_a_token_that_arrives_expired_is_not_fetched_for_each_request(plugin, clock):
    plugin.gives(token="late", expires=clock.now - 3600)
    loaded = await load_configuration(kubeconfig(user=plugin.user()))
    assert ({await token(loaded) for _ in range(20)}, plugin.runs) == ({"late"}, 1)
    clock.now += 10
    assert (await token(loaded), plugin.runs) == ("late", 2)


async def test_certificates_are_renewed_on_expiry_and_on_401(plugin, witness, authority, clock):
    plugin.gives(pair=authority.issue("carol"), expires=clock.now + 900)
    async with ApiClient(await load_configuration(witness.kubeconfig(plugin.user()))) as api:
        assert await whoami(api) == {"status": 200, "certificate": "carol", "token": None, "as": []}
        plugin.gives(pair=authority.issue("dave"))
        clock.now += 900
        assert (await whoami(api))["certificate"] == "dave"
        plugin.gives(pair=authority.issue("erin"), token="both")
        witness.rejected.add("dave")
        assert await whoami(api) == {
            "status": 200,
            "certificate": "erin",
            "token": "both",
            "as": [],
        }
        plugin.gives(token="alone")
        witness.rejected.add("erin")
        assert await whoami(api) == {"status": 200, "certificate": None, "token": "alone", "as": []}


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


async def test_a_plugin_that_hangs_is_stopped_with_its_children(plugin):
    plugin.does("sleep 100 & echo $! > child; wait")
    with pytest.raises(ConfigurationError, match="did not finish within 1 s"):
        await load_configuration(kubeconfig(user=plugin.user()), plugin_timeout=1)
    started = [path for path in (plugin.folder / "runs", plugin.folder / "child") if path.exists()]
    pids = [pid for path in started for pid in path.read_text().split()]
    await until(lambda: not any(map(is_running, pids)))


async def test_a_child_that_keeps_the_pipes_open_does_not_hold_up_the_token(plugin):
    plugin.does(
        "touch linger; (n=0; while [ -e linger ] && [ $((n += 1)) -lt 900 ]; do sleep 0.1; done) &"
        "\ncat output"
    )
    try:
        assert await token(await load_configuration(kubeconfig(user=plugin.user()))) == "first"
    finally:
        (plugin.folder / "linger").unlink()


async def test_much_error_output_does_not_harm_a_plugin(plugin):
    plugin.does("set -e; head -c 3000000 /dev/zero >&2; cat output")
    assert await token(await load_configuration(kubeconfig(user=plugin.user()))) == "first"


def credential(**status):
    return {"apiVersion": EXEC_V1, "kind": "ExecCredential", "status": status}


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (SECRET, "did not print an ExecCredential"),
        (f"token: !!int {SECRET}", "did not print an ExecCredential"),
        (credential(token="t") | {"kind": SECRET}, "did not print an ExecCredential"),
        ([SECRET], "did not print an ExecCredential"),
        (credential(token=SECRET) | {"apiVersion": SECRET}, "another apiVersion"),
        (credential(), "neither a token nor a certificate"),
        (credential(token=f"{SECRET}\nmore"), "line break"),
        (credential(token={"a": SECRET}), "token must be text"),
        (credential(clientKeyData=SECRET), "must come together"),
        (credential(clientKeyData=SECRET, clientCertificateData=SECRET), "PEM"),
        (credential(token=SECRET, expirationTimestamp=SECRET), "not a time"),
        (credential(token=SECRET, expirationTimestamp="2030-01-01T00:00:00"), "not a time"),
    ],
)
async def test_bad_output_is_explained_but_not_quoted(plugin, output, message):
    plugin.prints(output)
    with pytest.raises(ConfigurationError, match=message) as caught:
        await load_configuration(kubeconfig(user=plugin.user()))
    assert SECRET not in whole_report(caught.value)


async def test_endless_output_is_cut_off(plugin):
    plugin.does("exec yes")
    with pytest.raises(ConfigurationError, match="more than 1 MiB"):
        await load_configuration(kubeconfig(user=plugin.user()))


async def test_what_a_failing_plugin_says_is_repeated_nowhere(plugin, clock, caplog, capfd):
    plugin.gives(token="first", expires=clock.now + 900)
    loaded = await load_configuration(kubeconfig(user=plugin.user()))
    plugin.does("echo 'bad password: pw1'; echo 'bad password: pw2' >&2; exit 1")
    clock.now += 900
    with pytest.raises(ConfigurationError, match="exit status 1") as caught:
        await token(loaded)
    assert "cannot renew" in caplog.text
    assert "password" not in whole_report(caught.value) + caplog.text + "".join(capfd.readouterr())


FORK = """
import asyncio, os, sys, kcache
from tests.config.support import credential_headers

loaded = asyncio.run(kcache.load_configuration(sys.argv[1]))
loaded._source.renewal(rejected=True)
if os.fork() == 0:
    asyncio.run(asyncio.wait_for(loaded._refresh(rejected=True), 30))
    print(asyncio.run(credential_headers(loaded))["authorization"], flush=True)
    os._exit(0)
os.wait()
"""


def test_a_forked_child_does_not_wait_for_its_parent_s_run(plugin, tmp_path):
    plugin.does("sleep 0.2; cat output")
    path = write(tmp_path / "config", kubeconfig(user=plugin.user()))
    done = subprocess.run([sys.executable, "-c", FORK, path], capture_output=True, timeout=90)
    assert done.stdout == b"Bearer first\n", done.stderr

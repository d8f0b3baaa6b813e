"""The result is an ordinary Configuration, and getting it leaves no trace."""

import copy
import gc
import http.client
import json
import logging
import os
import pickle
import stat
import tempfile
from pathlib import Path

import pytest
from kubernetes_asyncio import client
from kubernetes_asyncio.stream import WsApiClient

from kcache import ConfigurationError, load_configuration
from tests.config.support import (
    SECRET,
    credential_headers,
    encoded,
    kubeconfig,
    whoami,
    write,
)
from tests.support import until


@pytest.fixture(autouse=True)
def _no_default(monkeypatch):
    monkeypatch.setattr(client.Configuration, "_default", None)


@pytest.fixture
def inline_pair(authority):
    certificate, key = authority.issue("carol")
    return {"client-certificate-data": encoded(certificate), "client-key-data": encoded(key)}


async def test_stock_clients_get_fresh_tokens_through_the_default(witness, plugin, clock):
    plugin.gives(token="first", expires=clock.now + 900)
    client.Configuration.set_default(await load_configuration(witness.kubeconfig(plugin.user())))
    gc.collect()
    async with client.ApiClient() as api, WsApiClient() as sockets:
        assert (await whoami(api))["token"] == "first"
        plugin.gives(token="second")
        clock.now += 900
        output = await client.CoreV1Api(sockets).connect_get_namespaced_pod_exec("a", "b")
        assert "second" in output
        assert (await whoami(api))["token"] == "second"
    assert plugin.runs == 2


async def test_a_new_stock_client_gets_the_latest_certificate(witness, plugin, authority, clock):
    plugin.gives(pair=authority.issue("carol"), expires=clock.now + 900)
    loaded = await load_configuration(witness.kubeconfig(plugin.user()))
    twin = copy.deepcopy(loaded)
    plugin.gives(pair=authority.issue("dave"))
    clock.now += 900
    await credential_headers(loaded)
    async with client.ApiClient(twin) as api:
        assert await whoami(api) == {"status": 200, "certificate": "dave", "token": None, "as": []}


async def test_copies_are_independent_and_keep_their_files(witness, inline_pair):
    loaded = await load_configuration(witness.kubeconfig(inline_pair | {"token": "first"}))
    twin, shallow = copy.deepcopy(loaded), copy.copy(loaded)
    twin.api_key["BearerToken"] = "Bearer assigned"
    assert await credential_headers(shallow) == {"authorization": "Bearer first"}
    del loaded, shallow
    gc.collect()
    async with client.ApiClient(twin) as api:
        seen = await whoami(api)
    assert (seen["token"], seen["certificate"]) == ("assigned", "carol")


async def test_no_global_and_no_file_changes(tmp_path, plugin, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "urllib3")
    monkeypatch.setattr(http.client.HTTPConnection, "debuglevel", 2)
    path = write(tmp_path / "config", kubeconfig(user=plugin.user()))
    before = path.stat().st_mtime_ns, dict(os.environ)
    loaded = await load_configuration(path)
    client.Configuration.__deepcopy__(loaded, {})
    assert isinstance(loaded, client.Configuration)
    assert client.Configuration._default is None
    assert logging.getLogger("urllib3").level == logging.INFO
    assert http.client.HTTPConnection.debuglevel == 2
    assert (path.stat().st_mtime_ns, dict(os.environ)) == before
    loaded.debug = True
    assert logging.getLogger("urllib3").level == logging.DEBUG
    loaded.debug = False


@pytest.mark.parametrize("in_memory", [True, False])
async def test_keys_are_private_and_go_with_the_configuration(
    tmp_path, monkeypatch, inline_pair, in_memory
):
    if not in_memory:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    elif not hasattr(os, "memfd_create"):
        pytest.skip("this build of Python has no files in memory")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    loaded = await load_configuration(kubeconfig(user=inline_pair))
    path = Path(loaded.key_file[:])
    status = os.stat(path)
    assert stat.S_IMODE(status.st_mode) == 0o600
    assert len(os.listdir(tmp_path)) == (0 if in_memory else 1)
    del loaded
    await until(lambda: not os.access(path, os.F_OK) or os.stat(path).st_ino != status.st_ino)


async def test_a_pickled_model_holds_no_credentials(plugin, authority):
    plugin.gives(token=SECRET, pair=authority.issue("carol"))
    loaded = await load_configuration(kubeconfig(user=plugin.user(args=[SECRET])))
    loaded.set_default(loaded)
    assert client.Configuration.get_default().host == loaded.host
    pickled = pickle.dumps(client.V1Pod(kind="Pod"))
    assert SECRET.encode() not in pickled
    assert b"PRIVATE KEY" not in pickled
    pod = pickle.loads(pickled)
    assert pod == client.V1Pod(kind="Pod")
    with pytest.raises(ConfigurationError, match="pickled"):
        await credential_headers(pod.local_vars_configuration)
    shown = [repr(loaded), repr(loaded._source), repr(loaded._source.latest)]
    assert SECRET not in json.dumps(shown)

"""The program's own TLS, proxy and credentials, on its calls and on kcache's."""

import asyncio
import contextlib
import json
import time

import pytest
import urllib3
from kubernetes import client, config

import kcache.kubernetes
from tests.clients.kubernetes.support import configuration_of, read
from tests.config.support import Authority, ScriptedPlugin, Witness, tunnel_proxy

pytestmark = pytest.mark.usefixtures("new_threads")


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture
async def witness(authority):
    async with Witness(authority) as server:
        yield server


def trusting(witness, pair=(None, None)):
    configuration = configuration_of(witness)
    configuration.ssl_ca_cert = str(witness.authority.certificate)
    configuration.cert_file, configuration.key_file = (each and str(each) for each in pair)
    return configuration


async def token_sent(api):
    call = client.CoreV1Api(api).list_node
    response = await asyncio.to_thread(call, _preload_content=False)
    return json.loads(response.data)["token"]


async def test_kcaches_own_requests_take_the_programs_route(witness, connect, authority):
    async with tunnel_proxy(witness.port) as (address, tunnels):
        configuration = trusting(witness, authority.issue("ann"))
        configuration.proxy, configuration.no_proxy = f"http://{address}", None
        with connect(configuration, cache=None) as api, contextlib.suppress(kcache.Error):
            await asyncio.to_thread(api.discovery.resolve, "pods")
        assert tunnels
    assert {(each["certificate"], each["token"]) for each in witness.seen} == {("ann", "admin")}


async def test_an_untrusted_server_is_not_tried_again(witness, connect, tmp_path):
    configuration = trusting(witness)
    configuration.ssl_ca_cert = str(Authority(tmp_path).certificate)
    api = connect(configuration, cache=None)
    with pytest.raises(urllib3.exceptions.MaxRetryError, match="CERTIFICATE_VERIFY_FAILED"):
        await token_sent(api)
    assert not any(api.statistics().retries.by_reason.values())


async def test_an_exec_plugin_runs_again_only_when_its_token_expires(witness, connect, tmp_path):
    plugin, configuration = ScriptedPlugin(tmp_path), configuration_of(witness)
    plugin.gives(token="expired", expires=time.time() - 60)
    kubeconfig = witness.kubeconfig(plugin.user())
    config.load_kube_config_from_dict(kubeconfig, client_configuration=configuration)
    plugin.gives(token="new", expires=time.time() + 3600)
    api = connect(configuration, cache=None)
    assert ([await token_sent(api) for _ in range(3)], plugin.runs) == (["new"] * 3, 2)


def test_a_put_whose_reply_is_lost_is_sent_again_only_by_the_programs_own_retries(connect, server):
    def replace(retries):
        configuration = configuration_of(server)
        configuration.retries = retries
        server.requests.clear()
        server.faults.disconnect(applied=True, method="PUT")
        v1 = client.CoreV1Api(connect(configuration, cache=None))
        with contextlib.suppress(urllib3.exceptions.HTTPError):
            v1.replace_namespaced_config_map("a", "default", {"metadata": {"name": "a"}})
        return len(server.requests.matching(method="PUT"))

    assert (replace(None), replace(1)) == (1, 2)


def test_a_read_whose_connection_drops_is_sent_again(connect, server):
    api = connect(cache=None)
    client.CoreV1Api(api).list_node()
    server.faults.disconnect(resource="configmaps")
    assert read(api).data == {"v": "0"}

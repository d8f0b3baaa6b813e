"""Token and certificate files that change under a running client."""

import asyncio
import json

import pytest
from kubernetes_asyncio import client, config

import kcache
from kcache import ApiClient, ConfigurationError, load_configuration
from tests.config.support import Authority, Witness, whoami, write


async def open_watch(api):
    response = await api.call_api(
        "/api/v1/pods",
        "GET",
        query_params=[("watch", True)],
        auth_settings=["BearerToken"],
        _preload_content=False,
    )
    return response, json.loads(await response.content.readline())


@pytest.fixture
def install(tmp_path, authority):
    """Put a user's certificate or key in place, as the kubelet does: by a new link."""

    def install(name, parts=("client-certificate", "client-key")):
        pair = dict(zip(("client-certificate", "client-key"), authority.issue(name), strict=True))
        for part in parts:
            (tmp_path / "new").symlink_to(pair[part])
            (tmp_path / "new").replace(tmp_path / part)
        return {part: str(tmp_path / part) for part in pair}

    return install


async def test_the_service_account_token_is_followed(pod, witness, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(witness.port))
    async with ApiClient(await load_configuration()) as api:
        assert (await whoami(api))["token"] == "account-token"
        write(pod / "token", "rotated\n")
        assert (await whoami(api))["token"] == "rotated"
        response, seen = await open_watch(api)
        response.close()
        assert seen["token"] == "rotated"


async def test_the_last_token_serves_while_its_file_is_empty_or_gone(tmp_path, witness, caplog):
    path = write(tmp_path / "token", "first")
    async with ApiClient(await load_configuration(witness.kubeconfig({"tokenFile": path}))) as api:
        write(path, "")
        assert (await whoami(api))["token"] == "first"
        path.unlink()
        assert (await whoami(api))["token"] == "first"
        assert caplog.text.count("keeping the last token") == 1
        witness.rejected.add("first")
        with pytest.raises(ConfigurationError, match=r"cannot read the token file.*rejected"):
            await whoami(api)
        write(path, "second")
        assert (await whoami(api))["token"] == "second"


@pytest.mark.parametrize("loader", ["kcache", "stock"])
async def test_new_requests_get_a_rotated_certificate_while_a_watch_runs_on(
    witness, install, loader
):
    document = witness.kubeconfig(install("carol"))
    if loader == "stock":
        configuration = client.Configuration()
        await config.load_kube_config_from_dict(document, client_configuration=configuration)
    else:
        configuration = await load_configuration(document)
    async with ApiClient(configuration) as api:
        old_watch, seen = await open_watch(api)
        assert seen["certificate"] == (await whoami(api))["certificate"] == "carol"
        install("dave")
        new_watch, seen = await open_watch(api)
        assert seen["certificate"] == (await whoami(api))["certificate"] == "dave"
        witness.release.set()
        assert await old_watch.content.read() == await new_watch.content.read() == b"end\n"


async def test_half_a_rotation_keeps_the_last_pair(witness, install, caplog):
    async with ApiClient(await load_configuration(witness.kubeconfig(install("carol")))) as api:
        install("dave", ["client-certificate"])
        response, seen = await open_watch(api)
        response.close()
        assert seen["certificate"] == (await whoami(api))["certificate"] == "carol"
        assert caplog.text.count("does not belong") == 1
        install("dave", ["client-key"])
        assert (await whoami(api))["certificate"] == "dave"


async def test_rotations_under_load_lose_no_request_and_leave_no_pool(witness, install, sessions):
    configuration = await load_configuration(witness.kubeconfig(install("carol")))
    configuration.connection_pool_maxsize = 2
    async with ApiClient(configuration) as api:
        calls = []
        for name in ["dave", "carol"] * 5:
            calls += [asyncio.create_task(whoami(api)) for _ in range(5)]
            await calls[-5]
            install(name)
        assert {answer["status"] for answer in await asyncio.gather(*calls)} == {200}
        assert len(witness.seen) == 50
        await whoami(api)
        await whoami(api)
        assert [each for each in sessions if not each.closed] == [api.rest_client.pool_manager]


async def test_a_rotated_authority_is_trusted(tmp_path, witness, authority):
    bundle = write(tmp_path / "ca", authority.certificate.read_text())
    configuration = await load_configuration({}, server=witness.url, certificate_authority=bundle)
    async with ApiClient(configuration) as api, Witness(Authority(tmp_path)) as successor:
        await whoami(api)
        write(bundle, bundle.read_text() + successor.authority.certificate.read_text())
        configuration.host = successor.url
        assert (await whoami(api))["status"] == 200


@pytest.fixture
def stock(witness, authority):
    configuration = client.Configuration(witness.url, {"BearerToken": "Bearer first"})
    configuration.ssl_ca_cert = str(authority.certificate)
    return configuration


async def test_a_stock_hook_gets_a_second_chance_after_a_401(witness, stock):
    def hook(configuration):
        if witness.seen:
            configuration.api_key["BearerToken"] = "Bearer second"

    stock.refresh_api_key_hook = hook
    witness.rejected.add("first")
    async with ApiClient(stock) as api:
        assert (await whoami(api))["status"] == 200
    assert [seen["token"] for seen in witness.seen] == ["first", "second"]


async def test_an_unchanged_token_is_not_sent_twice_and_an_assigned_one_is_used(witness, stock):
    witness.rejected.add("first")
    async with ApiClient(stock) as api:
        assert (await whoami(api))["status"] == 401
        stock.api_key["BearerToken"] = "Bearer second"
        assert (await whoami(api))["status"] == 200
    assert [seen["token"] for seen in witness.seen] == ["first", "second"]


async def test_the_client_of_kubernetes_aio_takes_a_loaded_configuration(witness, plugin):
    official = pytest.importorskip("kubernetes.aio").client
    plugin.counts()
    witness.rejected.add("run-1")
    loaded = await load_configuration(witness.kubeconfig(plugin.user() | {"as": "ann"}))
    async with kcache.kubernetes.aio.ApiClient(loaded, cache=None) as api:
        seen = await official.CustomObjectsApi(api).get_cluster_custom_object("a.b", "v1", "c", "d")
    assert (seen["token"], seen["as"]) == ("run-2", [["Impersonate-User", "ann"]])

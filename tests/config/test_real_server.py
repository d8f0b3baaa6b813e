"""The real apiserver says who we are, and the real kubectl must be told the same."""

import asyncio
import json
import os
import subprocess

import pytest
import yaml
from kubernetes_asyncio import client

from kcache import ApiClient, Error, load_configuration
from kcache.testing import ControlPlane
from tests.config.support import encoded, kubeconfig, tunnel_proxy, write
from tests.support import until

pytestmark = pytest.mark.real

MASTERS = ["system:masters"]


@pytest.fixture(scope="module")
def plane(authority):
    with ControlPlane(apiserver_flags=[f"--client-ca-file={authority.certificate}"]) as plane:
        yield plane


@pytest.fixture
def cluster_entry(plane):
    return yaml.safe_load(plane.kubeconfig.read_text())["clusters"][0]["cluster"]


def token_of(plane, user):
    return plane.configuration_for(user).api_key["BearerToken"].removeprefix("Bearer ")


async def identity(api):
    review = await client.AuthenticationV1Api(api).create_self_subject_review({})
    return api.sanitize_for_serialization(review.status.user_info)


async def kubectl(plane, *arguments):
    command = [plane.kubectl, *arguments, "-o", "json"]
    done = await asyncio.to_thread(
        subprocess.run, command, capture_output=True, stdin=subprocess.DEVNULL, timeout=60
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    "case",
    ["token", "file", "token+file", "files", "data", "exec", "exec-pair", "exec+token", "as"],
)
@pytest.mark.since(28, "SelfSubjectReview")
async def test_same_identity_as_kubectl(
    plane, cluster_entry, authority, plugin, tmp_path, monkeypatch, case
):
    certificate, key = authority.issue("root-one", groups=MASTERS)
    write(tmp_path / "users/crt", certificate.read_text())
    write(tmp_path / "users/key", key.read_text())
    write(tmp_path / "users/token", token_of(plane, "bob") + "\n")
    alice = {"token": token_of(plane, "alice")}
    plugin.gives(
        **{"pair": (certificate, key)} if "pair" in case else {"token": token_of(plane, "bob")}
    )
    run = plugin.user(command="../bin/plugin", provideClusterInfo=True)
    pair = {"client-certificate-data": encoded(certificate), "client-key-data": encoded(key)}
    other = {"as": "ann", "as-uid": "7", "as-groups": ["a", "b, c"]}
    other["as-user-extra"] = {"example.com/scopes": ["x", "y"]}
    user, name = {
        "token": (alice, "alice"),
        "file": ({"tokenFile": "token"}, "bob"),
        "token+file": (alice | {"tokenFile": "token"}, "bob"),
        "files": ({"client-certificate": "crt", "client-key": "key"}, "root-one"),
        "data": (pair | alice, "root-one"),
        "exec": (run, "bob"),
        "exec-pair": (run, "root-one"),
        "exec+token": (run | alice, "alice"),
        "as": (pair | other, "ann"),
    }[case]
    paths = [
        write(tmp_path / "users/config", {"users": [{"name": "main", "user": user}]}),
        "",
        tmp_path / "missing",
        write(tmp_path / "config", kubeconfig(cluster_entry, {"token": "no"}, {"namespace": "n"})),
        write(tmp_path / "later", kubeconfig(name="later")),
    ]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, paths)))
    loaded = await load_configuration()
    ours = plugin.runs and plugin.request
    async with ApiClient(loaded) as api:
        found = await identity(api)
    assert found["username"] == name
    assert found == (await kubectl(plane, "auth", "whoami"))["status"]["userInfo"]
    assert ours == (plugin.runs and plugin.request)
    view = await kubectl(plane, "config", "view", "--minify")
    assert loaded.context == view["current-context"]
    assert loaded.host == view["clusters"][0]["cluster"]["server"]
    assert loaded.namespace == view["contexts"][0]["context"]["namespace"]


@pytest.mark.since(28, "SelfSubjectReview")
async def test_an_informer_and_discovery_outlive_rotation_behind_a_proxy(
    plane, cluster_entry, authority, tmp_path
):
    def install(name):
        certificate, key = authority.issue(name, groups=MASTERS)
        return write(tmp_path / "pair", certificate.read_text() + key.read_text())

    user = dict.fromkeys(["client-certificate", "client-key"], install("root-one"))
    async with tunnel_proxy(int(plane.url.rpartition(":")[2])) as (address, heads):
        route = {"proxy-url": f"http://{address}", "tls-server-name": "kubernetes.default"}
        async with ApiClient(
            await load_configuration(kubeconfig(cluster_entry | route, user))
        ) as api:
            maps = await api.lister(client.V1ConfigMap, namespace="default")
            assert len(heads) >= 2
            install("root-two")
            assert (await identity(api))["username"] == "root-two"
            assert (await api.discovery.resolve("deploy")).kind == "Deployment"
            body = {"metadata": {"name": "after"}}
            await client.CoreV1Api(api).create_namespaced_config_map("default", body)
            await until(lambda: maps.get("after", "default"))


@pytest.mark.since(28, "SelfSubjectReview")
async def test_a_refused_certificate_or_token_is_replaced(
    plane, cluster_entry, authority, plugin, tmp_path
):
    stranger = type(authority)(tmp_path).issue("stranger")
    for refused, accepted, name in [
        ({"pair": stranger}, {"pair": authority.issue("carol")}, "carol"),
        ({"token": "revoked"}, {"token": token_of(plane, "bob")}, "bob"),
    ]:
        plugin.gives(**refused)
        async with ApiClient(
            await load_configuration(kubeconfig(cluster_entry, plugin.user()))
        ) as api:
            plugin.gives(**accepted)
            assert (await identity(api))["username"] == name
    assert plugin.runs == 4


async def test_an_informer_recovers_once_its_plugin_does(plane, cluster_entry, plugin, clock):
    plugin.gives(token=token_of(plane, "admin"), expires=clock.now + 900)
    loaded = await load_configuration(kubeconfig(cluster_entry, plugin.user()))
    async with ApiClient(loaded) as api:
        plugin.does("echo 'Please log in' >&2; exit 1")
        clock.now += 900
        informer = api.informer(client.V1Namespace)
        await until(lambda: plugin.runs == 2)
        with pytest.raises(Error, match="exit status 1"):
            await informer.wait_synced(timeout=1)
        plugin.gives(token=token_of(plane, "admin"))
        clock.now += 30
        await until(lambda: any(each.synced for each in api.statistics().informers))
    assert plugin.runs == 3

"""The Roles that the fake writes from the requests that it has seen."""

import json
import subprocess
import sys

import pytest
from kubernetes_asyncio import client

import kcache
from kcache.controller import EventRecorder, apply
from kcache.testing import FakeApiServer, ManifestError, load_manifests
from tests.controller.support import manifest

SUITE = """
import pytest
from kubernetes_asyncio import client

pytestmark = pytest.mark.asyncio


@pytest.mark.kcache_role("operator.yaml")
async def test_polls(kcache_client):
    for _ in range(50):
        await client.CoreV1Api(kcache_client).read_namespace("default")


async def test_lists(kcache_client):
    await client.CoreV1Api(kcache_client).list_namespaced_pod("shop")
"""


def summary(roles):
    return {
        (role["metadata"].get("namespace"), *rule["resources"], *rule.get("resourceNames", ())): (
            " ".join(rule["verbs"])
        )
        for role in roles
        for rule in role["rules"]
    }


async def work(api, owner):
    await api.lister("configmaps", namespace="default")
    await apply(api, manifest("child", kind="Secret"), owner=owner, field_manager="me")
    await EventRecorder(api, "me").record(owner, "Made", "a child")
    await client.CoreV1Api(api).list_node()


async def test_a_program_that_keeps_to_a_namespace_gets_a_role_there(fake_apiserver, kcache_client):
    await work(kcache_client, fake_apiserver.objects.create(manifest("owner")))
    fake_apiserver.objects.list("services")
    fake_apiserver.requests.clear()
    assert summary(fake_apiserver.roles("me")) == {
        (None, "nodes"): "list",
        ("default", "configmaps"): "get list watch",
        ("default", "configmaps/finalizers"): "update",
        ("default", "events"): "create patch",
        ("default", "secrets"): "get create patch",
    }


async def test_one_that_reads_all_namespaces_may_write_to_all_but_has_one_lease(
    fake_apiserver, kcache_client
):
    await client.CoreV1Api(kcache_client).list_pod_for_all_namespaces()
    await client.CoreV1Api(kcache_client).create_namespaced_secret(
        "default", {"metadata": {"name": "a"}}
    )
    with pytest.raises(client.ApiException):
        await client.CoordinationV1Api(kcache_client).read_namespaced_lease("lock", "default")
    assert summary(fake_apiserver.roles("me")) == {
        (None, "pods"): "list",
        (None, "secrets"): "create",
        ("default", "leases", "lock"): "get",
    }


async def test_the_roles_allow_the_same_work_and_no_other(fake_apiserver, kcache_client):
    await work(kcache_client, fake_apiserver.objects.create(manifest("owner")))
    roles = "\n".join(map(json.dumps, fake_apiserver.roles("me")))
    with pytest.raises(kcache.UsageError, match="before taking its configuration"):
        fake_apiserver.restrict_to(roles)
    async with FakeApiServer() as server:
        with pytest.raises(ManifestError, match="no Role"):
            server.restrict_to(json.dumps(manifest("a")))
        server.restrict_to(roles)
        async with kcache.ApiClient(await kcache.load_configuration(server.kubeconfig)) as api:
            await work(api, server.objects.create(manifest("owner")))
            assert {(each.user, each.status == 403) for each in server.requests} == {
                ("alice", False)
            }
            with pytest.raises(client.ApiException, match="forbidden"):
                await client.CoreV1Api(api).list_namespaced_secret("default")


def test_pytest_writes_the_roles_of_a_whole_suite_and_runs_it_under_them(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "pytest", "-q", "--strict-markers", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout

    (tmp_path / "test_user.py").write_text(SUITE)
    assert "2 passed" in run("--kcache-write-role=operator.yaml", "-n2")
    roles = load_manifests(tmp_path / "operator.yaml")
    assert summary(roles) == {(None, "namespaces"): "get", ("shop", "pods"): "list"}
    assert {role["metadata"]["name"] for role in roles} == {"operator"}
    (tmp_path / "operator.yaml").write_text(json.dumps(roles[1]))
    assert "1 failed, 1 passed" in run()
    (tmp_path / "operator.yaml").write_text(json.dumps(roles[0]))
    assert "1 failed, 1 passed" in run("--kcache-role=operator.yaml")

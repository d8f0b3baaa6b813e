import asyncio
import contextlib
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import aiohttp
import pytest
from kubernetes_asyncio import client

from examples import drain_controller
from examples.drain_controller import NAME, REQUEST, condition_of, reason_of
from kcache.testing import ControlPlane

SCRIPT = Path(drain_controller.__file__)
MANIFEST = SCRIPT.with_suffix(".yaml")
ACCOUNT = f"system:serviceaccount:{NAME}:{NAME}"


async def until(condition):
    async with asyncio.timeout(90):
        while not (result := await condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    return result


class Cluster:
    """An administrator's view of a fake or real cluster that has the manifest applied."""

    def __init__(self, api, folder):
        self.core, self.policy = client.CoreV1Api(api), client.PolicyV1Api(api)
        self.apps = client.AppsV1Api(api)
        self.leases = client.CoordinationV1Api(api)
        self.folder, self.kubeconfig = folder, folder / "kubeconfig"
        self.arguments = [f"--kubeconfig={self.kubeconfig}", f"--namespace={NAME}", "--port=0"]
        self.arguments.append("--replacement-timeout=0")  # Nothing replaces these tests' pods.

    async def log_in(self, server):
        """Write a kubeconfig that holds nothing but the service account's token."""
        request = {"spec": {"audiences": [], "expirationSeconds": 3600}}
        reply = await self.core.create_namespaced_service_account_token(NAME, NAME, request)
        document = json.loads(server.kubeconfig.read_text())
        document["users"] = [{"name": "admin", "user": {"token": reply.status.token}}]
        self.kubeconfig.write_text(json.dumps(document))

    async def add_node(self, name, *, pods=1, must_stay=0):
        await self.core.create_node({"metadata": {"name": name}})
        status = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
        await self.core.patch_node_status(name, status)
        for number in range(pods):
            await self.add_pod(f"{name}-{number}", owner=name, node=name)
        budget = {"minAvailable": must_stay, "selector": {"matchLabels": {"on": name}}}
        body = {"metadata": {"name": name}, "spec": budget}
        await self.policy.create_namespaced_pod_disruption_budget("default", body)

    async def add_replica_set(self, name, replicas):
        """The owner of a node's pods. No controller runs, so it makes none."""
        labels, containers = {"owner": name}, [{"name": "main", "image": "main"}]
        template = {"metadata": {"labels": labels}, "spec": {"containers": containers}}
        spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}
        body = {"metadata": {"name": name}, "spec": spec}
        await self.apps.create_namespaced_replica_set("default", body)

    async def add_pod(self, name, *, owner, node):
        reference = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": owner, "uid": owner}
        owners = [reference | {"controller": True}]
        metadata = {"name": name, "labels": {"on": node, "owner": owner}, "ownerReferences": owners}
        # With no grace period, no kubelet is needed to end it.
        spec = {"nodeName": node, "terminationGracePeriodSeconds": 0}
        spec["containers"] = [{"name": "main", "image": "main"}]
        await self.core.create_namespaced_pod("default", {"metadata": metadata, "spec": spec})
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        await self.core.patch_namespaced_pod_status(name, "default", {"status": status})

    async def says(self, name, text):
        async def check():
            condition = condition_of(await self.core.read_node(name))
            return condition and text in condition.message

        await until(check)

    async def open_budget(self, name):
        body = {"spec": {"minAvailable": 0}}
        await self.policy.patch_namespaced_pod_disruption_budget(name, "default", body)

    async def request(self, name, value="true"):
        await self.core.patch_node(name, {"metadata": {"annotations": {REQUEST: value}}})

    async def reaches(self, name, reason, *, pods):
        async def check():
            node = await self.core.read_node(name)
            left = await self.core.list_namespaced_pod("default", label_selector=f"on={name}")
            return (reason_of(node), len(left.items)) == (reason, pods) and node

        return await until(check)

    async def events(self, name, *, last, kind="Normal"):
        async def check():
            selector = f"involvedObject.kind=Node,involvedObject.name={name},type={kind}"
            found = await self.core.list_namespaced_event("default", field_selector=selector)
            events = sorted(found.items, key=lambda event: int(event.metadata.resource_version))
            return events and events[-1].reason == last and [event.reason for event in events]

        return await until(check)

    @contextlib.asynccontextmanager
    async def controller(self, *arguments):
        task = asyncio.create_task(drain_controller.main([*self.arguments, *arguments]))
        yield
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    @contextlib.asynccontextmanager
    async def replica(self, name, *arguments):
        """The program in a process of its own, once it has read the Lease."""
        log = self.folder / f"{name}.log"
        with log.open("wb") as output:
            process = await asyncio.create_subprocess_exec(
                sys.executable, SCRIPT, *self.arguments, *arguments, stderr=output
            )

        async def started():
            text = log.read_text()
            assert process.returncode is None, text
            return re.search(r"election as (\S+).*port=(\d+).*(leading|standing by)", text, re.S)

        try:
            process.identity, port, _ = (await until(started)).groups()
            process.url, process.log = f"http://127.0.0.1:{port}", log
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()


@pytest.fixture
async def fake(fake_apiserver, tmp_path, monkeypatch):
    monkeypatch.setattr(drain_controller, "REPORT_INTERVAL", 0.05)
    fake_apiserver.objects.load(MANIFEST)
    fake_apiserver.simulate(parts=["budgets"])
    async with client.ApiClient(fake_apiserver.configuration) as api:
        await (cluster := Cluster(api, tmp_path)).log_in(fake_apiserver)
        yield cluster


async def fetch(replica, path):
    async with aiohttp.request("GET", replica.url + path, raise_for_status=True) as response:
        return await response.text()


@pytest.mark.fake_apiserver(watch_progress=False)  # So that informers need `list` too.
async def test_a_drain_uses_every_right_in_the_manifest(fake, fake_apiserver):
    await fake.add_node("a", pods=3, must_stay=1)
    await fake.add_node("untouched")
    await fake.request("a")
    async with fake.controller("--replacement-timeout=600"):
        await fake_apiserver.requests.wait_for(resource="mutatingwebhookconfigurations", timeout=90)
        await fake.open_budget("a")
        node = await fake.reaches("a", "Drained", pods=0)
        assert await fake.events("a", last="Drained") == ["Draining", "Drained"]
    assert (node.spec.unschedulable, condition_of(node).status) == (True, "True")
    assert {condition.type for condition in node.status.conditions} == {"Ready", "Drained"}
    assert not (await fake.reaches("untouched", None, pods=1)).spec.unschedulable

    assert not fake_apiserver.requests.matching(where=lambda request: request.status == 403)
    roles = fake_apiserver.objects.list("clusterroles") + fake_apiserver.objects.list("roles")
    unused = [
        (verb, resource)
        for role in roles
        if role["metadata"]["name"].startswith(NAME)
        for rule in role["rules"]
        for resource in rule["resources"]
        for verb in rule["verbs"]
        if not fake_apiserver.requests.matching(user=ACCOUNT, verb=verb, resource=resource)
    ]
    # Needed only when an Event repeats, and for the pods of a StatefulSet.
    assert set(unused) <= {("patch", "events"), ("get", "statefulsets")}


async def test_nodes_take_turns_and_a_request_can_be_withdrawn(fake):
    for name in "abc":
        await fake.add_node(name, must_stay=1)
    async with fake.controller("--max-concurrent=2"):
        await fake.request("a")
        taints = [{"key": REQUEST, "effect": "NoSchedule"}]
        await fake.core.patch_node("b", {"spec": {"taints": taints}})
        await fake.reaches("a", "Draining", pods=1)
        await fake.reaches("b", "Draining", pods=1)
        await fake.request("c")
        assert not (await fake.reaches("c", "Waiting", pods=1)).spec.unschedulable

        await fake.events("a", last="DrainWarning", kind="Warning")  # Of its budget.
        await fake.request("a", None)
        await fake.reaches("c", "Draining", pods=1)
        for name in "abc":
            await fake.open_budget(name)
        await fake.reaches("b", "Drained", pods=0)
        await fake.reaches("c", "Drained", pods=0)
        await fake.reaches("a", None, pods=1)
        assert await fake.events("a", last="DrainWithdrawn") == ["Draining", "DrainWithdrawn"]


async def test_the_condition_names_the_pods_and_budgets_that_block(fake):
    await fake.add_node("a", must_stay=1)
    await fake.request("a")
    async with fake.controller():
        await fake.says("a", "default/a-0: the budget default/a ")
        assert await fake.events("a", last="Draining") == ["Draining"]


async def test_the_next_node_waits_for_whole_workloads_across_a_restart(fake):
    for name in "ab":
        await fake.add_node(name)
    await fake.add_replica_set("a", 1)
    await fake.request("a")
    async with fake.controller("--replacement-timeout=600"):
        await fake.reaches("a", "Drained", pods=0)
    await fake.request("b")
    async with fake.controller("--replacement-timeout=600"):
        assert not (await fake.reaches("b", "Waiting", pods=1)).spec.unschedulable
        await fake.add_pod("a-1", owner="a", node="elsewhere")
        await fake.reaches("b", "Drained", pods=0)
    assert await fake.events("a", last="Drained") == ["Draining", "Drained"]


async def test_a_short_workload_holds_back_only_the_nodes_that_it_runs_on(fake):
    for name in "ab":
        await fake.add_node(name)
    await fake.add_replica_set("a", 2)
    await fake.request("a")
    async with fake.controller("--replacement-timeout=0.1", "--retry-after=3600"):
        node = await fake.reaches("a", "DrainFailed", pods=1)
        assert "the ReplicaSet default/a is short" in condition_of(node).message
        assert not node.spec.unschedulable
        await fake.request("b")
        await fake.reaches("b", "Drained", pods=0)


async def test_a_failed_drain_lets_the_next_begin_and_is_tried_again(fake):
    await fake.add_node("a")
    await fake.add_node("z", must_stay=1)
    await fake.request("z")
    async with fake.controller("--timeout=0.3", "--retry-after=0.001"):
        await fake.says("z", "default/z-0")
        await fake.request("a")
        await fake.reaches("a", "Drained", pods=0)
        await fake.open_budget("z")
        await fake.reaches("z", "Drained", pods=0)


async def test_too_many_failed_drains_halt_the_rest_across_a_restart(fake):
    await fake.add_node("a")
    await fake.add_node("z", must_stay=1)
    await fake.request("z")
    async with fake.controller("--timeout=0.05", "--retry-after=3600"):
        node = await fake.reaches("z", "DrainFailed", pods=1)
    assert "default/z-0" in condition_of(node).message
    await fake.request("a")
    async with fake.controller("--max-failed=0"):
        await fake.says("a", "too many drains have failed")
        await fake.core.delete_node("z")
        await fake.reaches("a", "Drained", pods=0)


async def test_sigterm_hands_the_lease_over(fake):
    await fake.add_node("a", pods=2, must_stay=1)
    await fake.request("a")
    async with fake.replica("only", "--lease-duration=600") as replica:
        await fake.reaches("a", "Draining", pods=1)
        assert await fetch(replica, "/healthz") == await fetch(replica, "/readyz") == "ok"
        metrics = await fetch(replica, "/metrics")
        assert f'leader_election_master_status{{name="{NAME}"}} 1.0' in metrics
        assert "kcache_drains_running 1.0" in metrics
        replica.send_signal(signal.SIGTERM)
        assert await replica.wait() == 0
    assert "Traceback" not in replica.log.read_text()
    assert not (await fake.leases.read_namespaced_lease(NAME, NAME)).spec.holder_identity


async def test_a_missing_right_ends_the_program_with_its_name(fake, fake_apiserver):
    fake_apiserver.objects.delete("roles", f"{NAME}-election", NAME)
    assert 'cannot get resource "leases"' in await drain_controller.main(fake.arguments)


@pytest.fixture
def plane():
    with ControlPlane(controllers=["disruption"]) as plane:
        apply = [plane.kubectl, f"--kubeconfig={plane.kubeconfig}", "apply", "-f", MANIFEST]
        subprocess.run([*apply, "--warnings-as-errors", "--cache-dir="], check=True, timeout=60)
        yield plane


@pytest.mark.real
async def test_the_standby_finishes_the_drain_of_a_leader_that_is_killed(plane, tmp_path):
    async with client.ApiClient(plane.configuration) as api:
        await (cluster := Cluster(api, tmp_path)).log_in(plane)
        await cluster.add_node("a", pods=6, must_stay=3)
        async with cluster.replica("first") as leader, cluster.replica("second") as standby:
            await cluster.request("a")
            node = await cluster.reaches("a", "Draining", pods=3)
            assert leader.identity in condition_of(node).message
            metrics = await fetch(standby, "/metrics")
            assert f'leader_election_master_status{{name="{NAME}"}} 0.0' in metrics
            assert re.search(r'kcache_informer_objects\{.*resource="nodes"\} 1', metrics)

            leader.kill()
            assert await leader.wait() == -signal.SIGKILL
            await cluster.open_budget("a")
            node = await cluster.reaches("a", "Drained", pods=0)
            assert condition_of(node).message == "evicted 3 pods"
            assert await cluster.events("a", last="Drained") == ["Draining", "Draining", "Drained"]
            lease = await cluster.leases.read_namespaced_lease(NAME, NAME)
            assert lease.spec.holder_identity == standby.identity
            assert 'code="403"' not in await fetch(standby, "/metrics")

            await cluster.request("a", None)
            node = await cluster.reaches("a", None, pods=0)
            assert [condition.type for condition in node.status.conditions] == ["Ready"]
            standby.terminate()
            assert await standby.wait() == 0

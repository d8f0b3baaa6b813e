"""Elections against the fake and the real server, and against client-go."""

import asyncio
import contextlib

import pytest
from kubernetes_asyncio import client

import kcache
from kcache.controller import Controller, LeaderElection
from tests.controller.support import Calls, manifest, running
from tests.support import until

# Quick to look, but with deadlines that a busy machine does not miss.
QUICK = {"lease_duration": 120, "renew_deadline": 100, "retry_period": 0.02}


async def forever():
    await asyncio.Event().wait()


@pytest.fixture
async def api(cluster):
    async with kcache.ApiClient(cluster.configuration, discovery_cache=None) as api:
        yield api


async def test_a_warm_standby_takes_over_when_the_leader_stops(api, namespace):
    await client.CoreV1Api(api).create_namespaced_config_map(namespace, manifest("a", namespace))
    first, second = (LeaderElection(api, "leader", namespace=namespace, **QUICK) for _ in "ab")
    controller = Controller(api, client.V1ConfigMap, calls := Calls(), namespace=namespace)
    async with controller, running(first.run(forever)) as leading:
        await until(lambda: first.is_leader)
        async with running(second.run(controller.run)):
            await until(lambda: second.statistics().leader == first.identity)
            assert not calls.keys
            leading.cancel()
            await until(lambda: calls.keys)
            lease = await client.CoordinationV1Api(api).read_namespaced_lease("leader", namespace)
            assert (lease.spec.holder_identity, lease.spec.lease_transitions) == (
                second.identity,
                1,
            )
            assert [each.lists for each in api.statistics().informers] == [1]


async def test_a_leader_outlives_edits_to_its_lease_and_its_deletion(api, namespace):
    leases, where = client.CoordinationV1Api(api), ("leader", namespace)

    async def renewed_since(lease):
        with contextlib.suppress(client.ApiException):
            current = await leases.read_namespaced_lease(*where)
            return current.spec.renew_time != lease.spec.renew_time

    election = LeaderElection(api, "leader", namespace=namespace, **QUICK)
    async with running(election.run(forever)):
        await until(lambda: election.is_leader)
        edited = await leases.patch_namespaced_lease(*where, {"metadata": {"labels": {"a": "b"}}})
        await until(lambda: renewed_since(edited))
        assert (await leases.read_namespaced_lease(*where)).metadata.labels == {"a": "b"}
        await leases.delete_namespaced_lease(*where)
        await until(lambda: renewed_since(edited))
        assert (election.is_leader, election.statistics().terms) == (True, 1)


async def test_losing_the_lease_allows_reconciles_no_grace(fake_apiserver, kcache_client):
    fake_apiserver.objects.create(manifest("a"))
    calls = Calls(lambda key: forever())
    controller = Controller(kcache_client, client.V1ConfigMap, calls, grace=3600)
    election = LeaderElection(kcache_client, "leader", namespace="default", **QUICK)

    async def work():
        await asyncio.gather(controller.run(), forever())

    async with running(election.run(work)):
        await until(lambda: calls.keys)
        body = {"spec": {"holderIdentity": "other"}}
        fake_apiserver.objects.patch("leases", "leader", "default", body=body)
        await until(lambda: not kcache_client.statistics().informers)
        assert not election.is_leader
    lease = fake_apiserver.objects.get("leases", "leader", "default")
    assert lease["spec"]["holderIdentity"] == "other"


async def test_leases_are_read_from_the_server_even_if_they_are_cached(fake_apiserver):
    options = {"cache": [client.V1Lease], "trust_misses": True, "discovery_cache": None}
    async with kcache.ApiClient(fake_apiserver.configuration, **options) as api:
        await api.wait_synced()
        await LeaderElection(api, "leader", namespace="default").run(lambda: asyncio.sleep(0))
        assert api.statistics().hits == 0
    assert len(fake_apiserver.requests.matching(verb="get", resource="leases")) == 2


async def test_the_stock_client_and_the_kubeconfig_s_namespace_will_do(cluster, namespace):
    configuration = await kcache.load_configuration(cluster.kubeconfig, namespace=namespace)
    async with client.ApiClient(configuration) as stock:
        leases = client.CoordinationV1Api(stock)
        election = LeaderElection(stock, "leader", identity="me")
        lease = await election.run(lambda: leases.read_namespaced_lease("leader", namespace))
    assert lease.spec.holder_identity == "me"


@pytest.mark.parametrize(
    ("user", "name", "namespace", "cause"),
    [
        ("bob", "leader", "default", "403 .*forbidden"),
        ("admin", "leader", "absent", '404 namespaces "absent" not found'),
        ("admin", "Not_A_Name", "default", "422 .*is invalid"),
    ],
)
async def test_a_hopeless_candidacy_fails_at_once(cluster, user, name, namespace, cause):
    async with kcache.ApiClient(cluster.configuration_for(user), discovery_cache=None) as api:
        with pytest.raises(kcache.ApiError, match=f"Lease {namespace}/{name}: {cause}"):
            await LeaderElection(api, name, namespace=namespace).run(forever)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"namespace": None}, "give the Lease's namespace"),
        ({"identity": ""}, "identity must not be empty"),
        ({"lease_duration": 15.5}, "whole seconds"),
        ({"renew_deadline": 14.5}, "at least 1 s below"),
        ({"retry_period": 9}, "1.2 times"),
    ],
)
async def test_unsafe_options_are_refused(kcache_client, options, message):
    with pytest.raises(ValueError, match=message):
        LeaderElection(kcache_client, "leader", **{"namespace": "default"} | options)


@contextlib.asynccontextmanager
async def controller_manager(plane, lease, log):
    with log.open("ab") as output:
        process = await asyncio.create_subprocess_exec(
            plane.kubectl.with_name("kube-controller-manager"),
            f"--kubeconfig={plane.kubeconfig}",
            "--secure-port=0",
            "--controllers=clusterrole-aggregation",
            f"--leader-elect-resource-name={lease}",
            "--leader-elect-lease-duration=4s",
            "--leader-elect-renew-deadline=3s",
            "--leader-elect-retry-period=500ms",
            "--v=4",
            stdout=output,
            stderr=output,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def test_a_lease_passes_both_ways_with_kube_controller_manager(control_plane, tmp_path):
    """Each side waits out more than a lease while the other renews, and takes over when it ends."""
    name, log, loop = "shared-with-client-go", tmp_path / "log", asyncio.get_running_loop()
    timing = {"lease_duration": 4, "renew_deadline": 3, "retry_period": 0.5}
    async with kcache.ApiClient(control_plane.configuration, discovery_cache=None) as api:

        async def spec():
            with contextlib.suppress(client.ApiException):
                leases = client.CoordinationV1Api(api)
                return (await leases.read_namespaced_lease(name, "kube-system")).spec

        async def is_held_by(test):
            return test((await spec()).holder_identity)

        election = LeaderElection(api, name, namespace="kube-system", identity="python", **timing)
        async with contextlib.AsyncExitStack() as stack:
            first = await stack.enter_async_context(controller_manager(control_plane, name, log))
            await until(spec)
            standing = await stack.enter_async_context(running(election.run(forever)))
            await asyncio.sleep(6)
            seen = election.statistics()
            assert (seen.terms, seen.leader) == (0, (await spec()).holder_identity)

            first.kill()
            killed = loop.time()
            await until(lambda: election.is_leader)
            assert loop.time() - killed > 2
            assert (await spec()).lease_transitions == 1

            await stack.enter_async_context(controller_manager(control_plane, name, log))
            await until(lambda: "python" in log.read_text())
            await asyncio.sleep(6)
            assert (await spec()).holder_identity == "python"
            assert (election.is_leader, election.statistics().terms) == (True, 1)

            standing.cancel()
            await until(lambda: is_held_by(lambda holder: holder not in ("python", "", None)))
            assert (await spec()).lease_transitions == 2

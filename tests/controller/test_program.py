import asyncio
import logging
import re
import signal

import aiohttp
import pytest

import kcache
from examples.greeter import Greeting, greeter
from kcache.controller import Controller, LeaderElection
from kcache.program import run_controllers
from tests.controller.support import Calls, manifest, running
from tests.support import until


@pytest.fixture
async def get(caplog):
    """Asks the program, on the port that it logged, and gives the status and the text."""
    caplog.set_level(logging.INFO, "kcache.program")

    async def get(path):
        await until(lambda: "port=" in caplog.text)
        port = re.search(r"port=(\d+)", caplog.text)[1]
        async with session.get(f"http://127.0.0.1:{port}{path}") as response:
            return response.status, await response.text()

    async with aiohttp.ClientSession() as session:
        yield get


async def test_a_program_serves_leads_and_hands_over(fake_apiserver, kcache_client, get):
    fake_apiserver.objects.load(Greeting)
    fake_apiserver.objects.create(Greeting(metadata={"name": "hello"}, spec={"who": "world"}))
    before, syncing = (
        signal.getsignal(signal.SIGTERM),
        fake_apiserver.faults.hang(resource="deploy"),
    )
    election = LeaderElection(kcache_client, "greeter", namespace="default")
    main = run_controllers(greeter(kcache_client), election=election, port=0, host="127.0.0.1")
    async with running(main) as program:
        assert [(await get(path))[0] for path in ("/healthz", "/readyz")] == [200, 503]
        syncing.lift()
        await fake_apiserver.objects.wait_for("deploy", "hello", timeout=60)
        assert (await get("/readyz"))[0] == 200
        _, metrics = await get("/metrics")
        for name in "workqueue_depth", "kcache_ready", "leader_election_master", "python_info":
            assert name in metrics
        signal.raise_signal(signal.SIGTERM)
        assert await program is None
    assert not fake_apiserver.objects.get("lease", "greeter")["spec"]["holderIdentity"]
    assert signal.getsignal(signal.SIGTERM) == before


async def test_a_standby_is_ready_and_reconciles_nothing(fake_apiserver, kcache_client, get):
    lease = manifest("lock", kind="Lease") | {"apiVersion": "coordination.k8s.io/v1"}
    fake_apiserver.objects.create(
        lease | {"spec": {"holderIdentity": "other", "leaseDurationSeconds": 600}}
    )
    election, calls = LeaderElection(kcache_client, "lock", namespace="default"), Calls()
    controller = Controller(kcache_client, "namespaces", calls)
    async with running(run_controllers(controller, election=election, port=0, host="127.0.0.1")):
        await until(lambda: election.statistics().leader == "other")
        assert ((await get("/readyz"))[0], calls.keys) == (200, [])


async def test_a_second_signal_ends_the_grace_period(kcache_client):
    calls = Calls(lambda key: asyncio.Event().wait())
    controller = Controller(kcache_client, "namespaces", calls, grace=600)
    async with running(run_controllers(controller)) as program:
        await until(lambda: calls.keys)
        signal.raise_signal(signal.SIGTERM)
        await until(lambda: not controller.statistics().workers)
        assert not program.done()
        signal.raise_signal(signal.SIGINT)
        await asyncio.wait_for(program, 60)


async def test_one_controller_s_failure_is_raised(kcache_client):
    controllers = [Controller(kcache_client, name, Calls()) for name in ("pods", "absent")]
    with pytest.raises(kcache.UnknownResourceError):
        await run_controllers(*controllers)
    with pytest.raises(TypeError, match="separate arguments"):
        await run_controllers(controllers)

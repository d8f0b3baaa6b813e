"""Elections at their default timing, on a virtual clock, with one Lease kept in memory."""

import asyncio
import contextlib
import copy
import math
import random
from itertools import pairwise

import pytest
from kubernetes_asyncio import client
from kubernetes_asyncio.client.exceptions import ApiException

import kcache
from kcache.controller import LeaderElection
from tests.controller.support import running, simulated
from tests.transport.simulation import now


class Server:
    def __init__(self):
        self.lease, self.version, self.stints = None, 0, []

    def serve(self, method, body):
        if method != "POST" and self.lease is None:
            raise ApiException(404 if method == "GET" else 409)
        if method != "GET":
            current = self.lease and self.lease["metadata"]["resourceVersion"]
            if body["metadata"].get("resourceVersion") != current:
                raise ApiException(409)
            self.put(**body["spec"])
        return copy.deepcopy(self.lease)

    def put(self, **spec):
        self.version += 1
        self.lease = {"metadata": {"resourceVersion": self.version}, "spec": spec}

    @property
    def spec(self):
        return self.lease["spec"]


class Candidate(client.ApiClient):
    """A replica whose requests take `there` seconds to arrive, and its replies `back`."""

    client_side_validation = True

    def __init__(self, server, name, *, cleanup=0):
        self.server, self.name, self.cleanup = server, name, cleanup
        self.there = self.back = 0.01
        self.status = None
        self.methods = []
        self.election = LeaderElection(self, "leader", namespace="a", identity=name)

    async def call_api(self, path, method, *arguments, body=None, **options):
        self.methods.append(method)
        # A request that has left is served even if its sender has given up.
        reply = asyncio.get_running_loop().create_future()
        asyncio.get_running_loop().call_later(self.there, self.arrive, method, body, reply)
        outcome = await reply
        await asyncio.sleep(self.back)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def arrive(self, method, body, reply):
        try:
            outcome = ApiException(self.status) if self.status else self.server.serve(method, body)
        except ApiException as error:
            outcome = error
        if not reply.done():
            reply.set_result(outcome)

    async def work(self):
        self.server.stints.append(stint := [self.name, now(), math.inf])
        try:
            await asyncio.sleep(1e9)
        finally:
            try:
                await asyncio.sleep(self.cleanup)
            finally:
                stint[2] = now()

    def running(self):
        return running(self.election.run(self.work))


@contextlib.asynccontextmanager
async def leader_and_standby(names="ab", **options):
    server = Server()
    a, b = (Candidate(server, name, **options) for name in names)
    async with a.running() as a.task:
        await asyncio.sleep(1)
        async with b.running():
            await asyncio.sleep(98.5)
            assert len(server.stints) == 1
            yield server, a, b


@simulated
async def test_a_leader_renews_with_one_write_and_a_standby_only_reads():
    async with leader_and_standby() as (server, a, b):
        assert a.methods == ["GET", "POST", *["PUT"] * 49]
        assert set(b.methods) == {"GET"}
        assert (a.election.is_leader, b.election.is_leader) == (True, False)
        assert b.election.statistics().leader == "a"
        assert (server.spec["leaseDurationSeconds"], server.spec["leaseTransitions"]) == (15, 0)


@simulated
async def test_a_leader_that_is_cut_off_stops_5_s_before_the_standby_starts():
    async with leader_and_standby() as (server, a, b):
        a.there = 1e6
        await asyncio.sleep(30)
        (_, _, stopped), (successor, started, _) = server.stints
        assert stopped == pytest.approx(98 + 10, abs=0.01)
        assert successor == "b"
        assert 98 + 15 < started < 98 + 15 + 2.5
        assert server.spec["leaseTransitions"] == 1
        assert a.election.statistics().last_error == "the server did not answer in time"
        a.there, b.status = 0.01, 500
        await asyncio.sleep(30)
        assert (a.election.is_leader, a.election.statistics().terms) == (True, 2)
        assert a.election.statistics().last_error is None


@pytest.mark.parametrize("trouble", [("there", 1e6), ("back", 1e6), ("status", 403)])
@simulated
async def test_short_trouble_costs_no_term(trouble):
    async with leader_and_standby() as (server, a, _):
        setattr(a, *trouble)
        await asyncio.sleep(4)
        a.there, a.back, a.status = 0.01, 0.01, None
        await asyncio.sleep(60)
        assert server.stints == [["a", pytest.approx(0.04), math.inf]]


@simulated
async def test_after_an_outage_for_all_the_leader_need_not_wait_out_its_own_lease():
    async with leader_and_standby() as (server, a, b):
        a.status = b.status = 503
        await asyncio.sleep(9)
        assert not a.election.is_leader
        a.status = None
        await asyncio.sleep(3)
        assert [name for name, *_ in server.stints] == ["a", "a"]
        assert server.spec["leaseTransitions"] == 0


@simulated
async def test_shutdown_renews_until_the_work_has_stopped_and_then_hands_over():
    async with leader_and_standby(cleanup=60) as (server, a, _):
        a.task.cancel()
        await asyncio.sleep(70)
        (_, _, stopped), (_, started, _) = server.stints
        assert stopped == pytest.approx(99.5 + 60)
        assert stopped < started < stopped + 2.5
    assert server.spec["holderIdentity"] == ""


@simulated
async def test_slow_cleanup_is_cut_short_before_the_lease_can_pass():
    async with leader_and_standby(cleanup=60) as (server, a, _):
        a.status = 500
        await asyncio.sleep(30)
        assert server.stints[0][2] == pytest.approx(98 + 12.5, abs=0.01)


@simulated
async def test_work_that_will_not_stop_fails_the_health_check(caplog):
    async def stubborn():
        while now() < 30:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(1)

    a = Candidate(Server(), "a")
    async with running(a.election.run(stubborn)) as task:
        await asyncio.sleep(1)
        a.status = 500
        await asyncio.sleep(13)
        assert a.election.healthy
        await asyncio.sleep(2)
        assert not a.election.healthy
        await asyncio.sleep(20)
        assert a.election.healthy
        assert not task.done(), "work that returned because it was cancelled has not finished"
    assert "ignores cancellation" in caplog.text


@simulated
async def test_a_lease_that_is_taken_stops_the_work_at_the_next_renewal():
    async with leader_and_standby() as (server, _, _):
        server.put(holderIdentity="other", leaseDurationSeconds=60, renewTime="1999")
        await asyncio.sleep(70)
        (_, _, stopped), (_, started, _) = server.stints
        assert stopped < 101
        assert 99.5 + 60 < started < 99.5 + 63, "by the holder's duration, and never by its clock"


@pytest.mark.parametrize("leader_is_cut_off", [False, True])
@simulated
async def test_deleting_the_lease_does_not_make_two_leaders(leader_is_cut_off):
    async with leader_and_standby() as (server, a, _):
        server.lease, a.status = None, 500 if leader_is_cut_off else None
        await asyncio.sleep(60)
        assert server.spec["holderIdentity"] == ("b" if leader_is_cut_off else "a")
        assert len(server.stints) == 1 + leader_is_cut_off
        assert all(one[2] < other[1] for one, other in pairwise(server.stints))


@simulated
async def test_two_replicas_with_one_identity_do_not_both_lead():
    async with leader_and_standby("aa") as (_, first, second):
        assert (first.election.is_leader, second.election.is_leader) == (True, False)


@simulated
async def test_a_paused_process_knows_at_once_that_it_no_longer_leads():
    async with leader_and_standby() as (_, a, _):
        asyncio.get_running_loop()._clock.now += 9
        assert not a.election.is_leader


@simulated
async def test_the_work_s_result_or_error_comes_back_after_a_release():
    server = Server()
    election = Candidate(server, "a").election
    assert await election.run(lambda: asyncio.sleep(30, "done")) == "done"
    assert server.spec["holderIdentity"] == ""
    with pytest.raises(ZeroDivisionError):
        await election.run(lambda: 1 / 0)
    assert server.spec["holderIdentity"] == ""


@simulated
async def test_a_release_that_hangs_delays_shutdown_by_5_s():
    async with leader_and_standby() as (_, a, _):
        a.there = 1e6
        a.task.cancel()
        await asyncio.wait([a.task])
        assert now() == pytest.approx(99.5 + 5)


@simulated
async def test_a_refusal_is_raised_only_before_the_server_has_ever_accepted():
    async with leader_and_standby() as (server, _, b):
        b.status = 403
        await asyncio.sleep(60)
        assert b.election.statistics().last_error.startswith("403")
        (c := Candidate(server, "c")).status = 403
        with pytest.raises(kcache.ApiError, match="cannot stand for Lease a/leader: 403"):
            await c.election.run(c.work)


@pytest.mark.parametrize("seed", range(10))
@simulated
async def test_work_never_overlaps_however_the_network_behaves(seed):
    chance, server = random.Random(seed), Server()
    candidates = [Candidate(server, name, cleanup=chance.choice([0, 1, 30])) for name in "abc"]

    def start(candidate):
        candidate.task = asyncio.create_task(candidate.election.run(candidate.work))

    for candidate in candidates:
        start(candidate)
    for _ in range(300):
        one = chance.choice(candidates)
        one.there, one.back = chance.choices([0.01, 1, 4, 12, 40], [8, 2, 1, 1, 1], k=2)
        one.status = chance.choices([None, 500], [5, 1])[0]
        if one.task.done():
            start(one)
        elif chance.random() < 0.1:
            one.task.cancel()
        await asyncio.sleep(chance.uniform(0, 10))
    for candidate in candidates:
        candidate.task.cancel()
    await asyncio.wait([candidate.task for candidate in candidates])
    assert len(server.stints) > 15
    assert all(one[2] < other[1] for one, other in pairwise(server.stints))

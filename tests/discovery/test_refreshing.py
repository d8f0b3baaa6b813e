"""When discovery asks the server, and how it bears a server's failures."""

import asyncio

import pytest

import kcache
from tests.discovery.server import FORMATS, Server, discovering, document
from tests.transport.simulation import now, response, simulated

pytestmark = pytest.mark.usefixtures("virtual_time")
METRICS = "metrics.k8s.io/v1beta1"


async def is_known(discovery, name):
    try:
        return bool(await discovery.resolve(name))
    except kcache.UnknownResourceError:
        return False


def lose_connection(path):
    raise ConnectionResetError("Server disconnected")


@pytest.mark.parametrize("format", ["v2", "v2beta1"])
@simulated
async def test_two_requests_cold_none_warm_and_two_304s_after_expiry(format):
    server = Server(format)
    async with discovering(server) as discovery:
        await asyncio.gather(*(is_known(discovery, n) for n in ["pods", "wd", "nothing"] * 20))
        assert server.seen == [("/api", 200), ("/apis", 200)]
        await asyncio.sleep(590)
        await discovery.resolve("deploy")
        assert len(server.seen) == 2
        await asyncio.sleep(20)
        await discovery.resolve("deploy")
        await discovery.refresh()
        assert server.seen[2:] == [("/api", 304), ("/apis", 304)] * 2


@simulated
async def test_without_aggregation_only_what_is_needed_is_asked_a_few_at_a_time():
    server = Server("legacy")
    for number in range(100):
        server.add(f"group{number}.io/v1", f"Kind{number}")
    async with discovering(server) as discovery:
        await discovery.resolve("pods")
        await discovery.resolve("widgets.v1.example.com")
        assert server.paths == ["/api", "/apis", "/api/v1", "/apis/example.com/v1"]
        await asyncio.gather(*(discovery.resolve(f"kind{number}") for number in range(100)))
    assert len(server.paths) == len(set(server.paths)) == 2 + len(server.apis)
    assert server.most_in_flight == 16


@pytest.mark.parametrize("format", FORMATS)
@simulated
async def test_a_miss_finds_a_new_crd(format):
    server = Server(format)
    async with discovering(server) as discovery:
        assert not await is_known(discovery, "things")
        assert not await is_known(discovery, "things")
        server.add("example.com/v1", "Thing")
        assert await is_known(discovery, "things")


@pytest.mark.parametrize(("format", "most"), [("v2", 3), ("legacy", 26)])
@simulated
async def test_misspellings_are_cheap_and_delay_a_new_crd_only_briefly(format, most):
    server = Server(format)
    async with discovering(server) as discovery:
        await discovery.resources()
        server.seen.clear()
        for number in range(100):
            assert not await is_known(discovery, f"typo{number}")
        assert len(server.seen) <= most
        server.add("new.io/v1", "Thing")
        await asyncio.sleep(1 if format == "v2" else 3)
        assert await is_known(discovery, "things")


@simulated
async def test_misses_at_once_share_one_refresh():
    server = Server()
    async with discovering(server) as discovery:
        await discovery.resources()
        await asyncio.gather(*(is_known(discovery, f"typo{number}") for number in range(100)))
    assert server.seen[2:] == [("/apis", 304)]


@simulated
async def test_a_miss_does_not_trust_a_refresh_that_began_before_it():
    server = Server()
    async with discovering(server) as discovery:
        earlier = asyncio.create_task(discovery.resolve("pods"))
        await asyncio.sleep(0.001)
        server.add("new.io/v1", "Thing")
        assert await is_known(discovery, "things")
        await earlier


@pytest.mark.parametrize("format", FORMATS)
@simulated
async def test_a_deleted_crd_goes_though_the_server_lags_behind_the_write(format):
    server = Server(format)
    async with discovering(server) as discovery:
        assert await is_known(discovery, "gadgets.other.io")
        discovery.invalidate()
        assert await is_known(discovery, "gadgets.other.io")
        del server.apis["other.io/v1"]
        await asyncio.sleep(0.3)
        assert not await is_known(discovery, "gadgets.other.io")


@pytest.mark.parametrize("format", FORMATS)
@simulated
async def test_a_broken_group_is_unavailable_and_spoils_no_other(format):
    server = Server(format)
    server.broken.add(METRICS)
    async with discovering(server) as discovery:
        for name in ["pods", "deploy", "wd"]:
            assert await is_known(discovery, name)
        with pytest.raises(kcache.UnknownResourceError, match=f"unavailable: {METRICS}"):
            await discovery.resolve("podmetrics")
        assert await discovery.unavailable() == [METRICS]
        assert len(await discovery.resources()) == 16
        for _ in range(20):
            with pytest.raises(kcache.UnavailableResourceError, match=f"{METRICS}.*503") as caught:
                await discovery.resolve("pods.metrics.k8s.io")
        assert caught.value.status == 503
        assert server.paths.count(f"/apis/{METRICS}") == 1
        server.broken.clear()
        await asyncio.sleep(5)
        assert await is_known(discovery, "pods.metrics.k8s.io")


@pytest.mark.parametrize("format", FORMATS)
@simulated
async def test_a_name_last_seen_in_a_group_that_broke_is_unavailable(format):
    server = Server(format)
    async with discovering(server) as discovery:
        await discovery.resources()
        server.broken |= {METRICS, "example.com/v1"}
        await discovery.refresh()
        with pytest.raises(kcache.UnavailableResourceError):
            await discovery.resolve("podmetrics")
        assert (await discovery.resolve("widgets")).version == "v1beta1"


@simulated
async def test_a_group_that_hangs_delays_only_names_that_could_be_in_it():
    server = Server("legacy")
    server.hanging.add(f"/apis/{METRICS}")
    async with discovering(server) as discovery:
        for name in ["pods", "deployments", "widgets.example.com"]:
            await discovery.resolve(name)
        assert now() < 0.1
        await discovery.resolve("widgets")
        with pytest.raises(kcache.UnavailableResourceError, match="no answer within 10 s"):
            await discovery.resolve("pods.metrics.k8s.io")
        assert now() < 10.1


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        (lambda path: response(403, {"kind": "Status", "message": "no rights"}), 403, "no rights"),
        (lambda path: response(200, b"<html>Sign in</html>"), 503, "not a discovery document"),
        (lambda path: response(200, b'{"kind": "\xff"}'), 503, "cannot read /api"),
        (lambda path: response(200, {}), 503, "not a discovery document"),
        (lose_connection, 503, "Server disconnected"),
    ],
)
@simulated
async def test_a_failure_is_never_taken_for_absence(fault, status, words):
    server = Server()
    async with discovering(server) as discovery:
        server.fault = fault
        with pytest.raises(kcache.ApiError, match=words) as caught:
            await discovery.resolve("pods")
        assert caught.value.status == status
        assert await document(discovery, "/apis") is None
        server.fault = None
        await discovery.resolve("pods")
        server.fault = fault
        await asyncio.sleep(700)
        assert await is_known(discovery, "pods")
        for _ in range(10):
            with pytest.raises(kcache.ApiError) as caught:
                await discovery.resolve("things")
            assert caught.value.status != 404


@simulated
async def test_a_silent_server_is_given_up_on():
    server = Server()
    server.hanging.add("/apis")
    async with discovering(server) as discovery:
        with pytest.raises(kcache.UnavailableResourceError, match="/apis: no answer within 30 s"):
            await discovery.resolve("pods")


@pytest.mark.parametrize("format", FORMATS)
@simulated
async def test_a_cancelled_caller_leaves_the_others_their_answer(format):
    server = Server(format)
    async with discovering(server) as discovery:
        first, second = (asyncio.create_task(discovery.resolve("pods")) for _ in range(2))
        await asyncio.sleep(0.001)
        first.cancel()
        assert (await second).kind == "Pod"
    assert server.paths.count("/apis") == 1


@pytest.mark.parametrize("path", ["/apis", "/api/v1"])
@simulated
async def test_closing_ends_those_who_wait(path):
    server = Server("legacy")
    server.hanging.add(path)
    async with discovering(server) as discovery:
        waiting = asyncio.create_task(discovery.resolve("pods"))
        await asyncio.sleep(1)
    with pytest.raises(kcache.UsageError, match="closed"):
        await waiting


@pytest.mark.parametrize(
    ("version", "minor"),
    [
        ({"minor": "31+"}, 31),
        ({"minor": "", "gitVersion": "v1.29.4-k3s1"}, 29),
        ({"minor": "34", "emulationMinor": "32"}, 32),
        ({}, None),
        (b"<html>", None),
    ],
)
@simulated
async def test_the_servers_minor_version_is_asked_once(version, minor):
    server = Server()
    server.version = version
    async with discovering(server) as discovery:
        assert [await discovery.server_minor() for _ in range(3)] == [minor] * 3
    assert server.paths == ["/version"]

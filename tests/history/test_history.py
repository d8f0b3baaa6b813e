"""Short runs of the history checker. `make soak` makes long ones."""

import pytest

from kcache.testing import ControlPlane
from kcache.testing.proxy import ProxyServer
from tests.history.faults import BREAKS, LAGS, STALLS, restart
from tests.history.programs import Program, Setup
from tests.history.run import run

MOST_RUNS = 6
SETUPS = [
    Setup("kubernetes_asyncio", "client", "overlapping", trust_misses=True),
    Setup("kubernetes", "installed", "automatic"),
    Setup("kubernetes.aio", "client", "whole", "config_map"),
]


async def check(server, setup, faults, *, cached=("get", "list", "pages", "watch")):
    """A run proves nothing of what no cache answered, so a slow machine may need another."""
    pytest.importorskip(f"{setup.library}.watch")  # `kubernetes.aio` has one since 37.
    unproven = set(cached)
    for seed in range(1, MOST_RUNS + 1):
        async with Program(server, setup) as program:
            result = await run(program, seed, faults)
        assert not result.violations, result.report()
        unproven -= set(+result.cached)
        if not unproven:
            return result
    pytest.fail(f"no cache answered {unproven}")


@pytest.fixture(scope="module", params=["bookmarks", "streaming lists"])
def real(request):
    streams = request.param == "streaming lists"
    with ControlPlane(streaming_lists=streams) as plane, ProxyServer(plane, pytest.fail) as server:
        yield server


@pytest.mark.parametrize("setup", SETUPS, ids=str)
async def test_the_guarantees_hold_through_faults(fake, setup):
    await check(fake, setup, LAGS + BREAKS)


async def test_no_read_is_older_than_max_staleness(fake):
    await check(fake, Setup(max_staleness=1.5), STALLS, cached=["get"])


@pytest.mark.real
@pytest.mark.parametrize("setup", SETUPS, ids=str)
async def test_the_guarantees_hold_on_a_real_server(real, setup):
    # A restart takes as long as all the rest, so one setup has it.
    faults = [each for each in LAGS + BREAKS if each is not restart or setup is SETUPS[0]]
    await check(real, setup, faults)


@pytest.mark.slow
async def test_the_guarantees_hold_through_the_proxy(fake):
    await check(fake, Setup("kubernetes_asyncio", "proxied"), LAGS + BREAKS)


@pytest.mark.real
async def test_the_guarantees_hold_through_the_proxy_on_a_real_server(real):
    faults = [each for each in LAGS + BREAKS if each is not restart]
    await check(real, Setup("kubernetes", "proxied", "automatic"), faults)


@pytest.mark.real
async def test_the_checker_accepts_the_stock_client_on_a_real_server(real):
    """So it asks no more of kcache than a server gives."""
    result = await check(real, Setup(way="stock"), LAGS, cached=())
    assert result.made["watch"] and not result.cached.total()

"""Short runs of the history checker. `make soak` makes long ones."""

import pytest

from kcache.testing import ControlPlane
from kcache.testing.proxy import ProxyServer
from tests.history.faults import BREAKS, LAGS, STALLS, restart
from tests.history.programs import Program, Setup
from tests.history.run import run

SETUPS = [
    Setup("kubernetes_asyncio", "client", "overlapping", trust_misses=True),
    Setup("kubernetes", "installed", "automatic"),
    Setup("kubernetes.aio", "client", "whole", "config_map"),
]


async def check(server, setup, faults):
    pytest.importorskip(setup.library)
    async with Program(server, setup) as program:
        result = await run(program, 1, faults)
    assert not result.violations, result.report()
    return result


@pytest.fixture(scope="module", params=["bookmarks", "streaming lists"])
def real(request):
    streams = request.param == "streaming lists"
    with ControlPlane(streaming_lists=streams) as plane, ProxyServer(plane, pytest.fail) as server:
        yield server


@pytest.mark.parametrize("setup", SETUPS, ids=str)
async def test_the_guarantees_hold_through_faults(fake, setup):
    result = await check(fake, setup, LAGS + BREAKS)
    assert all(result.cached[verb] for verb in ("get", "list", "pages", "watch")), result.cached


async def test_no_read_is_older_than_max_staleness(fake):
    result = await check(fake, Setup(max_staleness=1.5), STALLS)
    assert result.cached["get"]


@pytest.mark.real
@pytest.mark.parametrize("setup", SETUPS, ids=str)
async def test_the_guarantees_hold_on_a_real_server(real, setup):
    # A restart takes as long as all the rest, so one setup has it.
    faults = [each for each in LAGS + BREAKS if each is not restart or setup is SETUPS[0]]
    result = await check(real, setup, faults)
    assert result.cached["list"]


@pytest.mark.real
async def test_the_checker_accepts_the_stock_client_on_a_real_server(real):
    """So it asks no more of kcache than a server gives."""
    result = await check(real, Setup(way="stock"), LAGS)
    assert result.made["watch"] and not result.cached.total()

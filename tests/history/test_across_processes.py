"""Reads across processes, on the real server, with the real backoff."""

import pytest

from tests.history.across_processes import SWITCHES, Checker, TreeChecker
from tests.support import other, proxy, stock  # noqa: F401


@pytest.fixture
def cluster(control_plane):
    return control_plane


@pytest.fixture
def checker(request, cluster, proxy, other, namespace):  # noqa: F811
    if request.param == "kcache run":
        return TreeChecker(proxy, other, namespace, [str(cluster.kubectl)], seed=1)
    kubectl = [str(cluster.kubectl), "--kubeconfig", str(cluster.kubeconfig)]
    return Checker(proxy, other, namespace, kubectl, seed=1)


@pytest.mark.parametrize("checker", ["auto", "kcache run"], indirect=True)
async def test_no_read_misses_a_write_that_could_be_known(checker):
    async with checker.running(workers=3, objects=300):
        for kind in ["own", "sibling", "child", "sibling", "pause"] * 4 + ["cut", "sibling"] * 2:
            await checker.step(kind)
    assert checker.reads.keys() == SWITCHES.keys()
    assert checker.missed.total() == 0


@pytest.mark.parametrize(
    ("checker", "kind", "switch"),
    [
        *(("auto", kind, kind) for kind in SWITCHES),
        # To the proxy, each write in its tree is its own.
        *(("kcache run", kind, "own") for kind in ("sibling", "child")),
    ],
    indirect=["checker"],
)
async def test_the_checker_notices_each_mechanism_switched_off(checker, kind, switch):
    async with checker.running(workers=2, objects=30, switch_off=SWITCHES[switch]):
        while not checker.missed[kind]:
            assert checker.reads[kind] < 10
            await checker.step(kind)

"""Fixtures and guards for the whole suite."""

import asyncio
import inspect
import os
import signal
import uuid
import weakref

import aiohttp
import pytest
from hypothesis import HealthCheck, settings
from kubernetes_asyncio import client

from kcache.engine.automatic import ledger
from kcache.testing import ControlPlane
from kcache.testing.programs import DEFAULT_VERSION, install_root

settings.register_profile(
    "kcache",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("kcache")

_COMPARED_WITH_THE_FAKE = (
    "tests/conformance/",
    "tests/testing/test_clients.py",
    "tests/run/test_clients.py",
)

# Settled before any test moves XDG_CACHE_HOME, so that installed control planes are still found.
os.environ["KCACHE_CONTROL_PLANE_DIR"] = str(install_root())
# A shell's background job ignores Ctrl-C, and so would the programs that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    release = os.environ.get("KCACHE_K8S_VERSION") or DEFAULT_VERSION
    for item in items:
        if "control_plane" in item.fixturenames:
            item.add_marker(pytest.mark.real)
        is_about_the_fake = item.nodeid.startswith(_COMPARED_WITH_THE_FAKE)
        if release == DEFAULT_VERSION or not item.get_closest_marker("real"):
            continue
        if is_about_the_fake:
            item.add_marker(pytest.mark.skip(f"the fake is compared with {DEFAULT_VERSION}"))
        for mark in item.iter_markers("since"):
            minor, what = mark.args
            if int(release.split(".")[1]) < minor:
                item.add_marker(pytest.mark.skip(f"{release} lacks {what}"))


@pytest.fixture(scope="session")
def control_plane():
    """One real cluster for the session. A test that stops or overloads a server starts its own."""
    with ControlPlane() as plane:
        yield plane


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.real)])
def cluster(request):
    """The fake, then the real server: `.configuration`, `.configuration_for`, `.kubeconfig`."""
    if request.param == "real":
        return request.getfixturevalue("control_plane")
    server = request.getfixturevalue("fake_apiserver")
    server.simulate(parts=[])  # The real one runs no controllers either.
    return server


@pytest.fixture
async def namespace(cluster):
    """The name of a new namespace on `cluster`."""
    name = f"test-{uuid.uuid4().hex[:10]}"
    async with client.ApiClient(cluster.configuration_for("admin")) as api:
        await client.CoreV1Api(api).create_namespace({"metadata": {"name": name}})
    return name


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path_factory, request):
    """Keep tests from the developer's kubeconfig, cluster and cache folder, and from each other."""
    folder = tmp_path_factory.getbasetemp() / f"home-{uuid.uuid4().hex}"
    monkeypatch.setenv("KUBECONFIG", str(folder / "kubeconfig"))
    monkeypatch.setenv("KUBERC", "off")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    monkeypatch.setenv("KCACHE_RUNTIME_DIR", str(folder / "run"))
    monkeypatch.setenv("KUBECACHEDIR", str(folder / "kubectl"))
    for name in ("KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"):
        monkeypatch.delenv(name, raising=False)
    if not request.node.get_closest_marker("real"):
        # Each client with no CA of its own would spend 30 ms loading the system's.
        monkeypatch.setenv("SSL_CERT_FILE", os.devnull)
    # The stock loader read KUBECONFIG when it was imported.
    monkeypatch.setattr(
        "kubernetes_asyncio.config.kube_config.KUBE_CONFIG_DEFAULT_LOCATION",
        os.environ["KUBECONFIG"],
    )
    ledger._ledger.cache_clear()  # A later test's server may get the same port.
    yield
    if plane := request.node.funcargs.get("control_plane") or request.node.funcargs.get("cluster"):
        vars(plane).pop("configuration", None)  # The test may have edited it.


@pytest.fixture(autouse=True)
def sessions(monkeypatch):
    """The test's aiohttp sessions. Left to its warning, an open one would fail some later test."""
    made, construct = weakref.WeakSet(), aiohttp.ClientSession.__init__

    def noting(session, *arguments, **options):
        construct(session, *arguments, **options)
        made.add(session)

    monkeypatch.setattr(aiohttp.ClientSession, "__init__", noting)
    yield made
    assert all(session.closed for session in made), "the test left an aiohttp session open"


@pytest.fixture(autouse=True)
def _guard_async_tests(request, sessions):
    if inspect.iscoroutinefunction(request.function):
        request.getfixturevalue("_no_leaked_tasks")


@pytest.fixture
async def _no_leaked_tasks():
    """Set up before a test's other fixtures, so that it looks after they have cleaned up."""
    before = asyncio.all_tasks()
    yield
    for _ in range(10):  # A task that was just cancelled needs a few turns to end.
        leaked = asyncio.all_tasks() - before - {asyncio.current_task()}
        if not leaked:
            return
        await asyncio.sleep(0)
    report = "\n".join(map(repr, leaked))
    for task in leaked:
        task.cancel()
    await asyncio.wait(leaked, timeout=5)
    pytest.fail(f"the test left tasks running:\n{report}")

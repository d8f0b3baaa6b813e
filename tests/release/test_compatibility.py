"""Whatever a release offered, or wrote to disk, keeps working."""

import re
import shutil
import time
from pathlib import Path

import pytest
from kubernetes_asyncio import client

import kcache
from tests.release import surface

HERE = Path(__file__).parent
CHANGED_ON_PURPOSE = {
    "kcache.testing.FakeApiServer(allow_unenforced) defaults to False",
    "kcache.ApiClient(max_staleness) defaults to 90.0",
    # Their instances still are.
    *(
        f"kcache.{name} is a {base}"
        for name in ("ApiError", "UnavailableResourceError", "UnknownResourceError")
        for base in ("ApiException", "OpenApiException")
    ),
}


@pytest.fixture(scope="module")
def offered():
    return surface.facts()


@pytest.fixture(params=sorted(HERE.glob("*.txt")), ids=lambda file: file.stem)
def released(request):
    return set(request.param.read_text().splitlines())


def required(facts):
    return {fact for fact in facts if fact.endswith(" is required")}


def test_nothing_that_was_released_is_gone(released, offered):
    gone = released - required(released) - offered - CHANGED_ON_PURPOSE
    assert not gone, "\n".join(["no longer true:", *sorted(gone)])


def test_no_released_call_needs_a_new_argument(released, offered):
    added = required(offered) - released
    assert sorted(fact for fact in added if fact.partition("(")[0] in released) == []


@pytest.mark.parametrize(
    "route",
    [
        {},
        {"ssl_ca_cert": str(HERE / "authority.crt")},
        {"tls_server_name": "kubernetes", "proxy": "http://127.0.0.1:2"},
    ],
    ids=["plain", "authority", "proxy"],
)
async def test_a_discovery_cache_of_version_1_is_found_and_loaded(tmp_path, monkeypatch, route):
    """0.1.0 wrote these files. Only their times are renewed, so that no server need be asked."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for file in shutil.copytree(HERE / "discovery-v1", tmp_path / "kcache").iterdir():
        file.write_text(re.sub(r'"checked":[\d.]+', f'"checked":{time.time()}', file.read_text()))
        file.chmod(0o600)
    configuration = client.Configuration(host="https://127.0.0.1:1")
    for name, value in route.items():
        setattr(configuration, name, value)

    async with kcache.ApiClient(configuration, retries=0) as api:
        widgets, pods = await api.discovery.resolve("wd"), await api.discovery.resolve("po")
        assert api.statistics().requests.total == 0
    assert widgets.path("default", "a") == "/apis/example.com/v1/namespaces/default/widgets/a"
    assert (widgets.kind, widgets.singular, pods.kind) == ("Widget", "widget", "Pod")
    assert "watch" in pods.verbs
    assert "all" in pods.categories

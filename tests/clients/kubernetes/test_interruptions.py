"""Ctrl-C, or a time limit such as Celery's, at each point of a call in turn."""

import gc
import itertools

import pytest
from kubernetes import client

import kcache
from tests.clients.kubernetes.support import change, close_pools, configuration_of, read, until
from tests.interruptions import is_interrupted

# As with the stock client, a reply that is dropped before its end is left to the collector.
pytestmark = pytest.mark.filterwarnings("ignore:unclosed:ResourceWarning")


@pytest.fixture(params=["explicit", "installed"])
def api(request, server, connect, install):
    if request.param == "explicit":
        api = connect()
    else:
        install()
        api = client.ApiClient(configuration_of(server))
        api.statistics = kcache.statistics
    read(api)
    yield api
    close_pools(api.rest_client.pool_manager)
    gc.collect()


@pytest.fixture
def calls(v1):
    values, watches = itertools.count(1), []

    def write():
        v1.patch_namespaced_config_map("a", "default", {"data": {"v": str(next(values))}})

    def watch():
        watches.append(v1.list_namespaced_config_map("default", watch=True, _preload_content=False))
        watches[-1].read(1)
        watches[-1].close()

    yield {
        "cached get": lambda: read(v1.api_client),
        "cached list": lambda: v1.list_namespaced_config_map("default"),
        "live list": v1.list_node,
        "write": write,
        "served watch": watch,
    }
    for each in watches:
        each.close()


@pytest.mark.parametrize(
    "name", ["cached get", "cached list", "live list", "write", "served watch"]
)
def test_the_client_is_as_good_as_before(api, server, calls, name):
    point = 0
    while is_interrupted(calls[name], point):
        assert read(api).data == server.objects.get("configmaps", "a", "default")["data"]
        point += 1
    assert point > 100
    until(lambda: api.statistics().throttle.in_flight == 0)
    change(server, "last")
    until(lambda: read(api).data == {"v": "last"})
    [cache] = api.statistics().informers
    assert cache.errors == 0

import contextlib
import threading

import pytest
from kubernetes import client

import kcache.kubernetes
from tests.clients.kubernetes.support import close_pools, configuration_of, until


@pytest.fixture
def server(fake_apiserver):
    """The fake, with the config map `default/a`."""
    fake_apiserver.objects.create(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": {"v": "0"}}
    )
    return fake_apiserver


@pytest.fixture
def new_threads(server):
    """Names the threads that kcache has started in this test. None may outlive it."""
    before = set(threading.enumerate())

    def names():
        started = set(threading.enumerate()) - before
        return [each.name for each in started if each.name.startswith("kcache ")]

    yield names
    until(lambda: not names())


@pytest.fixture
def connect(server, new_threads):
    """Makes clients of the fake, and closes them after the test."""
    with contextlib.ExitStack() as stack:

        def make(configuration=None, *, kind=kcache.kubernetes.ApiClient, **options):
            options = {"cache": [client.V1ConfigMap], "discovery_cache": None} | options
            api = stack.enter_context(kind(configuration or configuration_of(server), **options))
            stack.callback(close_pools, api.rest_client.pool_manager)  # Not left to the collector.
            return api

        yield make


@pytest.fixture
def api(connect):
    api = connect()
    api.wait_synced()
    return api


@pytest.fixture
def v1(api):
    return client.CoreV1Api(api)


@pytest.fixture
def install(new_threads):
    yield lambda: kcache.install(cache=["configmaps"], discovery_cache=None)
    kcache.uninstall()

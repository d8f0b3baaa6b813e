"""What programs do to the stock client: subclasses, wrappers, mocks, tokens and `stream()`."""

import asyncio
import functools
import json
from unittest import mock

import pytest
import urllib3
from aiohttp import test_utils, web
from kubernetes import client, stream

import kcache.kubernetes
from tests.clients.kubernetes.support import (
    VERSION,
    change,
    configuration_of,
    read,
    set_token,
    until,
)

IS_37 = VERSION >= 37
SEND = "call_api" if IS_37 else "request"


@pytest.fixture(params=["explicit", "installed"])
def base(request, install):
    """The class that a program derives from. It takes a configuration, and caches config maps."""
    if request.param == "installed":
        install()
        return client.ApiClient

    class Explicit(kcache.kubernetes.ApiClient):
        def __init__(self, configuration):
            super().__init__(configuration, cache=["configmaps"], discovery_cache=None)

    return Explicit


def hits(api):
    return getattr(api, "statistics", kcache.statistics)().hits


def test_a_subclass_that_decodes_models_keeps_doing_so(base, server):
    class Marking(base):
        def _ApiClient__deserialize_model(self, data, kind):
            return ("marked", data["data"])

    with Marking(configuration_of(server)) as api:
        assert (read(api), hits(api)) == (("marked", {"v": "0"}), 1)


@pytest.mark.parametrize(
    ("owner", "name"), [(client.ApiClient, SEND), (client.rest.RESTClientObject, "request")]
)
@pytest.mark.parametrize("patched_first", [True, False])
def test_a_tracing_wrapper_sees_the_body_of_a_hit(server, install, owner, name, patched_first):
    def trace():
        inner = getattr(owner, name)

        @functools.wraps(inner)
        def tracing(*arguments, **options):
            response = inner(*arguments, **options)
            bodies.append(json.loads(response.read() if IS_37 else response.data))
            return response

        return mock.patch.object(owner, name, tracing)

    bodies = []
    with client.ApiClient(configuration_of(server)) as api:
        if not patched_first:
            install()
            read(api)
        with trace():
            if patched_first:
                install()
            assert [read(api).data, read(api).data] == [{"v": "0"}] * 2
            assert hits(api) >= 2
            if patched_first:
                kcache.uninstall()
    assert [body["data"] for body in bodies] == [{"v": "0"}] * 2


def test_a_mocked_pool_gets_the_call(base, server):
    with base(configuration_of(server)) as api:
        pool = api.rest_client.pool_manager = mock.create_autospec(
            urllib3.PoolManager, instance=True
        )
        pool.request.side_effect = ZeroDivisionError
        with pytest.raises(ZeroDivisionError):
            read(api)


def test_a_hit_has_its_status_and_headers(base, server):
    with base(configuration_of(server)) as api:
        call = client.CoreV1Api(api).read_namespaced_config_map_with_http_info
        model, status, headers = call("a", "default")
        assert (model.data, status, hits(api)) == ({"v": "0"}, 200, 1)
        assert headers["content-type"] == "application/json"
        assert IS_37 or json.loads(api.last_response.data)["data"] == {"v": "0"}


def test_watches_follow_a_rotating_token(connect, server):
    configuration, tokens = configuration_of(server), ["admin"]
    configuration.refresh_api_key_hook = lambda each: set_token(each, tokens[-1])
    api = connect(configuration)
    api.wait_synced()
    server.faults.accept_token("new")
    tokens.append("new")
    server.faults.reject_token("admin")
    server.faults.cut_watches()
    change(server, 1)

    def is_cached():
        before = hits(api)
        return read(api).data["v"] == "1" and hits(api) > before

    until(is_cached)
    assert api.statistics().live_reads.keys() <= {"stale"}


def test_a_token_that_is_set_by_hand_gets_none_of_the_earlier_ones_rights(base, server):
    server.faults.deny(user="bob")
    with base(configuration_of(server)) as api:
        read(api)
        set_token(api.configuration, "bob")
        with pytest.raises(client.ApiException, match="403"):
            read(api)


def test_a_token_in_a_default_header_is_the_clients_own(base, server):
    configuration = configuration_of(server)
    configuration.api_key = {}
    with base(configuration) as api:
        for spelling in ("Authorization", "authorization"):
            api.default_headers = {spelling: "Bearer admin"}
            before = hits(api)
            until(lambda: read(api) and hits(api) > before, 10)  # noqa: B023


async def test_exec_uses_its_own_websocket_and_leaves_the_cache_in_use(base, server, monkeypatch):
    async def execute(request):
        socket = web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
        await socket.prepare(request)
        await socket.send_bytes(b"\x01" + request.query["command"].encode())
        await socket.receive()
        return socket

    def program():
        with base(configuration_of(server)) as api:
            call = client.CoreV1Api(api).connect_get_namespaced_pod_exec
            session = stream.stream(call, "web", "default", command=["hi"], _preload_content=False)
            output = session.read_stdout(timeout=60)
            session.close()
            read(api)
            return output, hits(api)

    app = web.Application()
    app.router.add_get("/api/v1/namespaces/default/pods/web/exec", execute)
    async with test_utils.TestServer(app) as stub:
        connect = stream.ws_client.create_websocket

        def to_stub(configuration, url, *rest, **options):  # The fake has no exec.
            url = url.replace(server.url.rpartition(":")[2], str(stub.port), 1)
            return connect(configuration, url, *rest, **options)

        monkeypatch.setattr(stream.ws_client, "create_websocket", to_stub)
        assert await asyncio.to_thread(program) == ("hi", 1)


def test_uninstall_gives_the_stock_methods_back(server, install):
    before = dict(vars(client.ApiClient))
    install()
    with client.ApiClient(configuration_of(server)) as api:
        read(api)
        kcache.uninstall()
        assert type(read(api)) is client.V1ConfigMap
    assert dict(vars(client.ApiClient)) == before

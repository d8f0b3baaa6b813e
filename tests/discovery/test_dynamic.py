"""Which of a DynamicClient's requests the cache answers, and for whom."""

import pytest

from tests.discovery.server import FORMATS, Server, discovering, document
from tests.transport.simulation import now, response, simulated

pytestmark = pytest.mark.usefixtures("virtual_time")
PATHS = ["/apis", "/api/v1", "/apis/apps/v1"]


@pytest.mark.parametrize("format", FORMATS)
@simulated
async def test_documents_show_every_change_however_often_they_are_asked_for(format):
    server = Server(format)
    async with discovering(server) as discovery:
        for number in range(10):
            server.add("new.io/v1", f"Thing{number}")
            groups = (await document(discovery, "/apis"))["groups"]
            assert groups[-1]["preferredVersion"] == {"groupVersion": "new.io/v1", "version": "v1"}
            listed = (await document(discovery, "/apis/new.io/v1"))["resources"]
            assert listed[-1]["kind"] == f"Thing{number}"
        for path in ["/apis/absent.io/v1", "/healthz", "/openapi/v3"]:
            assert await document(discovery, path) is None


@simulated
async def test_the_version_is_left_to_the_server_since_it_shows_that_it_is_up():
    server = Server()
    async with discovering(server) as discovery:
        assert await document(discovery, "/version") is None
    assert server.paths == []


@pytest.mark.parametrize(
    "fields",
    [
        {"uncached": "credentials"},
        {"headers": {"Impersonate-User": "bob"}},
        {"headers": {"authorization": "Bearer other"}},
        {"headers": {"Cookie": "session=other"}},
        {"headers": {"accept": "application/yaml"}},
        {"query": [("timeout", "5s")]},
    ],
    ids=str,
)
@simulated
async def test_other_credentials_and_other_questions_go_to_the_server(fields):
    async with discovering(Server()) as discovery:
        for path in PATHS:
            assert await document(discovery, path, headers={"Accept": "application/json"})
            assert await document(discovery, path, **fields) is None


@simulated
async def test_generated_calls_and_other_hosts_are_left_alone():
    server = Server()
    async with discovering(server) as discovery:
        assert [await document(discovery, f"{path}/") for path in PATHS] == [None] * 3
        server.backend.settings["host"] = "https://other.invalid"
        assert [await document(discovery, path) for path in PATHS] == [None] * 3
    assert server.seen == []


@pytest.mark.parametrize("path", PATHS)
@simulated
async def test_a_user_whom_the_server_refuses_gets_nothing_from_the_disk(tmp_path, path):
    server = Server()
    async with discovering(server, tmp_path) as discovery:
        expected = await document(discovery, path)
    async with discovering(server, tmp_path) as discovery:
        server.seen.clear()
        assert await document(discovery, path) == expected
        assert server.seen == [("/apis", 304)]
        server.fault = lambda path: response(401)
        server.backend.name = "another"
        assert await document(discovery, path) is None
    async with discovering(server, tmp_path) as discovery:
        assert await document(discovery, path) is None


@simulated
async def test_the_callers_timeout_holds():
    server = Server()
    server.hanging.add("/apis")
    async with discovering(server) as discovery:
        with pytest.raises(TimeoutError, match="GET /api/v1 was waiting for discovery"):
            await document(discovery, "/api/v1", timeout=2)
    assert now() == pytest.approx(2)

"""The short cut around the stock `call_api` sends and returns what that method would."""

import datetime

import pytest
from kubernetes_asyncio import client

from tests.support import config_map


@pytest.fixture
def cluster(fake_apiserver):
    return fake_apiserver


CALLS = [
    lambda v1: v1.read_namespaced_config_map("a", "default"),
    lambda v1: v1.read_namespaced_config_map("a/../b?c#d é{namespace}", "default"),
    lambda v1: v1.read_namespaced_config_map("..", "default"),
    lambda v1: v1.read_namespaced_config_map(7, "default", _headers={"X-Number": "7"}),
    lambda v1: v1.read_namespaced_config_map(datetime.date(2030, 1, 2), "default"),
    lambda v1: v1.read_namespace_status("default", pretty=True),
    lambda v1: v1.list_namespaced_config_map("default", label_selector="a in (b, c)", limit=5),
    lambda v1: v1.list_namespaced_config_map("default", label_selector="a b"),
    lambda v1: v1.list_namespaced_config_map("default", label_selector=["a", "b"]),
]


async def test_requests_results_and_errors_are_the_stock_ones(connect, start, other, proxy):
    async def outcome(api, call):
        try:
            result = await call(client.CoreV1Api(api)), api.last_response.data
        except client.ApiException as error:
            result = error.status, error.reason, error.body, error.headers["Content-Type"]
        sent = proxy.requests[-1]
        return result, sent.method, sent.path, sent.query, sent.headers

    await other.create_namespaced_config_map("default", config_map("a"))
    stock = connect(kind=client.ApiClient)
    expected = [await outcome(stock, call) for call in CALLS]
    api, _ = start(cache=None)
    assert [await outcome(api, call) for call in CALLS] == expected


@pytest.mark.parametrize(
    "step", ["sanitize_for_serialization", "update_params_for_auth", "request", "deserialize"]
)
@pytest.mark.parametrize("where", ["class", "instance"])
async def test_a_step_that_the_program_has_replaced_is_not_skipped(start, monkeypatch, step, where):
    api, statistics = start(cache=["namespaces"])
    await client.CoreV1Api(api).read_namespace("default")
    owner, calls = type(api) if where == "class" else api, []
    before = getattr(owner, step)

    def replacement(*arguments, **options):
        calls.append(step)
        return before(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(owner, step, replacement)
        assert (await client.CoreV1Api(api).read_namespace("default")).metadata.name == "default"
    assert (bool(calls), statistics().hits) == (True, 2)

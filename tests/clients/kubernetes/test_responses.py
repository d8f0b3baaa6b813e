"""The urllib3 responses that `_preload_content=False` gives."""

import json

import pytest

WAYS_TO_READ = {
    "data": lambda response: [response.data],
    "read": lambda response: iter(response.read, b""),
    "read some": lambda response: iter(lambda: response.read(7), b""),
    "stream": lambda response: response.stream(7),
    "read_chunked": lambda response: response.read_chunked(),
    "lines": iter,
}


@pytest.fixture(params=["cached", "live"])
def response(request, v1, server):
    for kind in ("ConfigMap", "Secret"):  # The server sends only long replies in chunks.
        metadata = {"name": "long", "annotations": {"text": "x" * 3000}}
        server.objects.create({"apiVersion": "v1", "kind": kind, "metadata": metadata})
    v1.api_client.wait_caught_up()
    call = v1.list_namespaced_config_map if request.param == "cached" else v1.list_namespaced_secret
    return call("default", _preload_content=False)


@pytest.mark.parametrize("way", WAYS_TO_READ)
def test_a_response_that_has_been_read_is_closed(response, way):
    assert not response.closed
    pieces = WAYS_TO_READ[way](response)
    assert json.loads(b"".join(pieces))["kind"].endswith("List")
    assert response.closed
    assert response.read() == b""

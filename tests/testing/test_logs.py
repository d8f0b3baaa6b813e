import re

import pytest
from kubernetes_asyncio import client

from tests.conformance.samples import pod


@pytest.fixture(autouse=True)
def running(fake_apiserver):
    fake_apiserver.objects.seed(pod(nodeName="n") | {"status": {"phase": "Running"}})


def set_status(server, **status):
    server.objects.patch("pod", "a", subresource="status", body={"status": status})


@pytest.mark.parametrize(
    ("query", "pattern"),
    [
        ({}, "one\ntwo\né"),
        ({"tailLines": 2}, "two\né"),
        ({"tailLines": 0}, ""),
        ({"limitBytes": 5}, "one\nt"),
        ({"limitBytes": 5, "follow": "true"}, "one\nt"),
        ({"sinceSeconds": 3600}, "one\ntwo\né"),
        ({"sinceTime": "2999-01-01T00:00:00Z"}, ""),
        ({"timestamps": "true", "tailLines": 1}, r"[\d-]{10}T[\d:]{8}\.\d{9}Z é"),
    ],
)
def test_a_log_is_what_was_written(fake_apiserver, wire, query, pattern):
    fake_apiserver.write_log("a", "one\ntwo\n")
    fake_apiserver.write_log("a", "é".encode(), container="main")
    assert re.fullmatch(pattern, wire.get("pods/a/log", **query).data.decode())


async def test_a_client_reads_it(fake_apiserver, kcache_client):
    fake_apiserver.write_log("a", "hello\n")
    core = client.CoreV1Api(kcache_client)
    assert await core.read_namespaced_pod_log("a", "default") == "hello\n"


@pytest.mark.parametrize(
    "end",
    [
        lambda server: set_status(server, phase="Succeeded"),
        lambda server: set_status(server, containerStatuses=[{"name": "main", "restartCount": 1}]),
        lambda server: server.objects.delete("pod", "a", grace_period=0),
    ],
    ids=["finished", "restarted", "deleted"],
)
def test_following_lasts_as_long_as_the_container(fake_apiserver, wire, end):
    fake_apiserver.write_log("a", "old\n")
    with fake_apiserver.faults.hold_watches(), wire.open("GET", "pods/a/log", follow=1) as log:
        assert log.readline() == b"old\n"
        assert fake_apiserver.watches == [] and fake_apiserver.faults.cut_watches() == 0
        fake_apiserver.write_log("a", "new\n")
        assert log.readline() == b"new\n"
        end(fake_apiserver)
        assert log.read() == b""


def test_a_restart_begins_a_new_log(fake_apiserver, wire):
    fake_apiserver.write_log("a", "crash\n")
    assert "previous terminated container" in wire.get("pods/a/log", previous="true")["message"]
    set_status(fake_apiserver, containerStatuses=[{"name": "main", "restartCount": 1}])
    assert wire.get("pods/a/log").data == b""
    assert wire.get("pods/a/log", previous="true").data == b"crash\n"


def test_a_pending_container_has_no_log_yet(fake_apiserver, wire):
    set_status(fake_apiserver, phase="Pending")
    assert "is waiting to start" in wire.get("pods/a/log")["message"]


def test_writing_needs_the_pod_and_the_container(fake_apiserver):
    with pytest.raises(ValueError, match='pods "b" not found'):
        fake_apiserver.write_log("b", "text")
    with pytest.raises(ValueError, match="container other is not valid"):
        fake_apiserver.write_log("a", "text", container="other")

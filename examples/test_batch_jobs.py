import pytest
from kubernetes_asyncio import client

from examples.batch_jobs import main


@pytest.fixture
def arguments(fake_apiserver, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    limits = "--writes-per-second=200", "--changes-per-second=8000"
    return ["--kubeconfig", str(fake_apiserver.kubeconfig), *limits]


async def test_a_second_run_finishes_the_batch(fake_apiserver, arguments, capsys):
    assert await main([*arguments, "--jobs", "20"]) is None
    assert await main([*arguments, "--jobs", "250"]) is None
    output = capsys.readouterr().out
    assert "250/250" in output
    assert "Created 230 Jobs; 20 existed already.\netcd took 230 writes" in output
    async with client.ApiClient(fake_apiserver.configuration) as api:
        assert len((await client.BatchV1Api(api).list_namespaced_job("default")).items) == 250


async def test_a_refusal_stops_the_batch_with_its_cause(arguments):
    assert "absent" in await main([*arguments, "--namespace", "absent", "--jobs", "5"])


async def test_a_conflict_is_not_taken_for_an_existing_job(fake_apiserver, arguments, capsys):
    conflict = {"kind": "Status", "status": "Failure", "code": 409, "reason": "Conflict"}
    fake_apiserver.faults.respond(409, body=conflict, times=5, verb="create", resource="jobs")
    assert await main([*arguments, "--jobs", "20"]) is None
    assert "Created 20 Jobs; 0 existed" in capsys.readouterr().out
    assert len(fake_apiserver.objects.list("jobs", "default")) == 20

"""A new leader begins with all that the last one wrote."""

import pytest

import kcache
from kcache.controller import Controller, LeaderElection, read
from kcache.fleet import Fleet
from tests.controller.support import manifest, running
from tests.support import until

QUICK = {"namespace": "default", "lease_duration": 120, "renew_deadline": 100, "retry_period": 0.02}


@pytest.mark.parametrize("source", ["the election's client", "another client", "a fleet"])
async def test_a_controller_does_not_repeat_finished_work(fake_apiserver, kcache_client, source):
    async def reconcile(key):
        seen.extend([controller.get(key).data, (await controller.read(key)).data])

    seen, configuration = [], fake_apiserver.configuration
    fake_apiserver.objects.create(manifest("job"))
    async with kcache.ApiClient(configuration) as other, Fleet() as fleet:
        await fleet.join("one", configuration)
        api = {"another client": other, "a fleet": fleet}.get(source, kcache_client)
        async with Controller(api, "configmaps", reconcile) as controller:
            await until(lambda: fake_apiserver.watches)
            await fleet["one"].wait_synced()
            election = LeaderElection(kcache_client, "lock", **QUICK)
            held = fake_apiserver.faults.hold_watches()
            fake_apiserver.objects.patch("cm", "job", body={"data": {"done": "yes"}})
            async with running(election.run(controller.run)):
                await fake_apiserver.requests.wait_for(count=5, verb="update", timeout=60)
                held.lift()
                await until(lambda: seen)
    assert seen[:2] == [{"done": "yes"}] * 2


async def test_any_work_reads_what_the_last_leader_wrote(fake_apiserver, kcache_client):
    async def work():
        return jobs.get("job", "default").data, await read(kcache_client, "cm", "gone", "default")

    for name in "job", "gone":
        fake_apiserver.objects.create(manifest(name))
    jobs = await kcache_client.lister("configmaps")
    await until(lambda: fake_apiserver.watches)
    # Neither a resource that is not installed nor one that is refused holds the leader up.
    fake_apiserver.faults.deny(resource="secrets")
    for resource in "widgets.example.com", "secrets":
        with pytest.raises(kcache.ApiError):
            await kcache_client.informer(resource).wait_synced()
    fake_apiserver.faults.silence_watches()
    fake_apiserver.objects.patch("cm", "job", body={"data": {"done": "yes"}})
    fake_apiserver.objects.delete("cm", "gone")
    assert await LeaderElection(kcache_client, "lock", **QUICK).run(work) == ({"done": "yes"}, None)

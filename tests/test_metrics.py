import asyncio
import re
import subprocess
import sys
from pathlib import Path

import pytest
from kubernetes_asyncio import client
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import kcache
from kcache.controller import Controller, LeaderElection, Requeue, WorkQueue
from kcache.fleet import Fleet
from kcache.metrics import Collector
from kcache.metrics.names import HELP
from tests.controller.support import manifest, running
from tests.support import until


class Scraper:
    def __init__(self, *sources, **options):
        self.registry, self.collector = CollectorRegistry(), Collector(*sources, **options)
        self.registry.register(self.collector)

    def samples(self):
        """Through the text format, as Prometheus gets them."""
        families = text_string_to_metric_families(generate_latest(self.registry).decode())
        samples = [sample for family in families for sample in family.samples]
        assert len({(s.name, *sorted(s.labels.items())) for s in samples}) == len(samples)
        return samples

    def __call__(self, metric, **labels):
        matching = (s for s in self.samples() if labels.items() <= s.labels.items())
        return [sample.value for sample in matching if sample.name == metric]


async def test_a_client_s_reads_writes_and_caches(fake_apiserver, kcache_client):
    scrape, core = Scraper(kcache_client), client.CoreV1Api(kcache_client)
    await core.create_namespaced_config_map("default", manifest("a"))
    await kcache_client.lister(client.V1ConfigMap)
    await core.list_namespaced_config_map("default")
    fake_apiserver.faults.disconnect(verb="create")
    with pytest.raises(Exception, match="disconnected"):
        await core.create_namespaced_config_map("default", manifest("b"))
    with kcache.live(), pytest.raises(client.ApiException):
        await core.read_namespaced_secret("absent", "default")

    host = fake_apiserver.url.removeprefix("http://")
    labels = {"code": "201", "method": "POST", "host": host}
    assert scrape.registry.get_sample_value("rest_client_requests_total", labels) == 1
    assert scrape("rest_client_requests_total", code="<error>") == [1]
    assert scrape("kcache_cache_hits_total") == scrape("kcache_ready") == [1]
    assert scrape("kcache_live_reads_total", reason="bypassed") == [1]
    assert scrape("kcache_writes_total", resource="configmaps") == [1]
    assert scrape("kcache_informer_objects", resource="configmaps") == [1]
    assert scrape("kcache_informers_stale") == [0]
    assert scrape("kcache_informer_bytes", resource="configmaps")[0] > 0
    assert 0 < scrape("kcache_informer_staleness_seconds", resource="configmaps")[0] < 90


async def test_watches_served_and_live(kcache_client):
    scrape, core = Scraper(kcache_client), client.CoreV1Api(kcache_client)
    await kcache_client.lister(client.V1ConfigMap)

    async def watch():
        response = await core.list_namespaced_config_map("a", watch=True, _preload_content=False)
        response.close()

    await watch()
    with kcache.live():
        await watch()
    assert scrape("kcache_watch_hits_total") == [1]
    assert scrape("kcache_live_watches_total", reason="bypassed") == [1]


async def test_latency_and_waiting_are_told_apart(fake_apiserver):
    budgets = [kcache.WriteBudget(writes_per_second=4, burst=1)]
    async with kcache.ApiClient(fake_apiserver.configuration, write_budgets=budgets) as api:
        scrape, core = Scraper(api), client.CoreV1Api(api)
        creates = (core.create_namespaced_config_map("default", manifest(name)) for name in "ab")
        await asyncio.gather(*creates)
        fake_apiserver.faults.delay(0.3, verb="delete")
        await core.delete_namespaced_config_map("a", "default")
        await api.lister(client.V1ConfigMap)
        watches = len(fake_apiserver.requests.matching(verb="watch"))
        gets = len(fake_apiserver.requests.matching(method="GET"))

        latency, held = "rest_client_request_duration_seconds", "rest_client_rate_limiter_duration"
        assert scrape(f"{latency}_count", verb="POST") == [2]
        assert scrape(f"{latency}_count", verb="GET") == [gets - watches]
        # Lower bounds only, which no load on the machine can break.
        assert scrape(f"{latency}_bucket", verb="DELETE", le="0.25") == [0]
        assert scrape(f"{held}_seconds_sum", verb="POST")[0] > 0.2


async def test_a_load_quota_says_what_it_sees(fake_apiserver):
    quota = kcache.LoadQuota("configmaps", changes_per_second=1000, max_active=5000)
    async with kcache.ApiClient(fake_apiserver.configuration, write_budgets=[quota]) as api:
        scrape, core = Scraper(api), client.CoreV1Api(api)
        for number in range(40):
            await core.create_namespaced_config_map("default", manifest(f"a{number}"))
        await until(lambda: scrape("kcache_load_quota_active", quota=str(quota)) == [40])
        assert scrape("kcache_load_quota_changes_per_second")[0] > 0
        assert scrape("kcache_load_quota_changes_per_create")[0] >= 1
        assert scrape("kcache_load_quota_waiting") == scrape("kcache_load_quota_failing") == [0]


async def test_scopes_are_no_labels_and_counters_survive_their_informers(kcache_client):
    scrape = Scraper(kcache_client)
    listers = [await kcache_client.lister("cm", label_selector=f"job={n}") for n in range(5)]
    assert scrape("kcache_informers") == scrape("kcache_informer_lists_total") == [5]
    for lister in listers:
        await lister.close()
    await kcache_client.lister("cm")
    assert (scrape("kcache_informers"), scrape("kcache_informer_lists_total")) == ([1], [6])


async def test_resource_labels_are_bounded(kcache_client):
    scrape = Scraper(kcache_client, max_resources=2)
    for number in range(20):
        kcache_client.informer(f"misspelt{number}")
    assert scrape("kcache_informers_stale") == [1, 1, 18]
    resources = {sample.labels.get("resource") for sample in scrape.samples()}
    assert resources == {None, "misspelt0", "misspelt1", "(other)"}


async def test_controllers_queues_and_elections(fake_apiserver, kcache_client):
    fake_apiserver.objects.seed(*map(manifest, ["fine", "fails", "later", "stuck"]))

    async def reconcile(key):
        assert key.name != "fails"
        await asyncio.sleep(3600 * (key.name == "stuck"))
        return Requeue(after=3600) if key.name == "later" else None

    options = {"name": "maps", "workers": 2, "grace": 0, "first_backoff": 1000}
    controller = Controller(kcache_client, client.V1ConfigMap, reconcile, **options)
    election = LeaderElection(kcache_client, "leader", namespace="default")
    (queue := WorkQueue(name="own")).add("key")
    scrape = Scraper(controller, election, queue)
    assert scrape("leader_election_master_status", name="leader") == [0]
    async with running(election.run(controller.run)):
        await until(lambda: scrape("workqueue_queue_duration_seconds_count", name="maps") == [4])
        await until(lambda: scrape("controller_runtime_active_workers") == [1])
        assert scrape("leader_election_master_status") == [1]
        for result, count in {"success": 1, "error": 1, "requeue": 0, "requeue_after": 1}.items():
            assert scrape("controller_runtime_reconcile_total", result=result) == [count]
        assert scrape("controller_runtime_max_concurrent_reconciles", controller="maps") == [2]
        assert scrape("workqueue_work_duration_seconds_bucket", name="maps", le="+Inf") == [3]
        assert scrape("workqueue_retries_total", name="maps", controller="maps") == [1]
        assert scrape("workqueue_longest_running_processor_seconds", name="maps") > [0]
        assert scrape("workqueue_depth") == [0, 1]


async def test_a_fleet_s_series_come_and_go_and_names_stay_text(fake_apiserver):
    name = 'e"u\\\n} 1'
    async with Fleet(probe_period=0.01, discovery_cache=None) as fleet:
        scrape = Scraper(fleet)
        await fleet.join(name, fake_apiserver.configuration)
        assert scrape("kcache_cluster_healthy", cluster=name) == [1]
        fake_apiserver.faults.respond(500, path="/readyz", times=None)
        await until(lambda: scrape("kcache_cluster_healthy") == [0])
        await fleet.leave(name)
        assert not scrape.samples()


async def test_clients_of_one_host_add_up_and_its_password_is_left_out(fake_apiserver):
    configuration = fake_apiserver.configuration
    async with kcache.ApiClient(configuration) as a, kcache.ApiClient(configuration) as b:
        for api in (a, b):
            await client.CoreV1Api(api).list_node()
        scrape = Scraper(a, b, a)
        configuration.host = "https://user:password@example.com"
        assert scrape("kcache_live_reads_total", host="example.com") == [2]
        assert scrape("kcache_ready") == [1]
        scrape.collector.remove(b)
        assert scrape("kcache_live_reads_total") == [1]


async def test_scrapes_from_another_thread_while_the_loop_is_busy(fake_apiserver, kcache_client):
    fake_apiserver.objects.seed(*(manifest(f"m-{n}") for n in range(50)))
    controller = Controller(
        kcache_client, "cm", lambda key: asyncio.sleep(0, Requeue(after=0)), workers=20
    )
    scrape = Scraper(kcache_client, controller)
    async with running(controller.run()):
        await until(lambda: controller.statistics().queue.adds)
        adds = await asyncio.to_thread(lambda: [scrape("workqueue_adds_total") for _ in range(10)])
    assert adds == sorted(adds)


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="not from this dict"):
        Collector({"eu": "https://example.com"})
    with pytest.raises(ValueError, match="Duplicated"):
        Scraper().registry.register(Collector())
    program = "import sys; sys.modules['prometheus_client'] = None; import kcache.metrics"
    failed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "the extra `metrics`" in failed.stderr


def test_the_docs_list_exactly_these_metrics():
    text = (Path(__file__).parent.parent / "docs/reference.md").read_text()
    cells = " ".join(re.findall(r"^\| (`.*?) \|", text, re.M))
    assert set(re.findall(r"`(\w+)`", cells)) == set(HELP)

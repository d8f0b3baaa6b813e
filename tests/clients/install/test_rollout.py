"""Shadow mode, `kcache status`, the pause, metrics and settings from the environment."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import sysconfig
import venv
from collections import Counter
from pathlib import Path

import aiohttp
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import kcache
from kcache.cli.main import main
from kcache.clients.environment import metrics_address, options_from_environment
from kcache.host.exporter import exposition
from kcache.metrics import Collector
from kcache.processes import board
from kcache.processes.report import report
from tests.support import until

POLLER = """
import os, signal, sys
from kubernetes import client, config
config.load_kube_config()
def poll(times):
    for _ in range(times):
        client.CoreV1Api().list_namespace()
"""


@pytest.fixture
def package():
    return "kubernetes_asyncio"


@pytest.fixture
def status(capsys):
    def status():
        capsys.readouterr()
        assert main(["status", "-o", "json"]) == 0
        return json.loads(capsys.readouterr().out)

    return status


@pytest.fixture
def python(fake_apiserver):
    def python(code, *flags, **variables):
        environment = os.environ | {"KUBECONFIG": str(fake_apiserver.kubeconfig)} | variables
        command = [sys.executable, *flags, "-c", code]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)

    return python


async def test_shadow_mode_gives_the_servers_answers_and_counts_differences(
    on_fake, install, fake_apiserver, status
):
    install(shadow=True, cache=["configmaps"])
    await on_fake.write("default")
    await on_fake.read("default")
    await until(lambda: fake_apiserver.watches)
    with fake_apiserver.faults.hold_watches():
        fake_apiserver.objects.patch("configmaps", "a", "default", body={"data": {"value": "2"}})
        assert (await on_fake.read("default")).data == {"value": "2"}
    await until(lambda: status()["totals"]["differed_milliseconds"])
    totals = status()["totals"]
    assert (totals["hits"], totals["shadow_hits"], totals["differed"]) == (0, 2, 1)
    assert len(fake_apiserver.requests.matching(verb="get", resource="configmaps")) == 2
    assert "1 of 2 answers would have differed" in report(board.total(board.entries()))


async def test_a_pause_stops_caches_until_it_is_undone(on_fake, install, fake_apiserver, status):
    install()
    await on_fake.write("default")
    await on_fake.warm("default")
    await until(lambda: status()["processes"][0]["caches"])
    (cache,) = status()["processes"][0]["caches"]
    assert (cache["resource"], cache["objects"], cache["balance"] > 0) == ("configmaps", 1, True)
    assert await asyncio.to_thread(main, ["pause"]) == 0
    assert not await on_fake.is_hit("default")
    await until(lambda: not fake_apiserver.watches)
    assert (status()["paused"], status()["totals"]["live"]["paused"]) == (True, 1)
    assert await asyncio.to_thread(main, ["resume"]) == 0
    await on_fake.warm("default")
    own = fake_apiserver.requests.matching(verb="watch")[0].headers["User-Agent"]
    assert own.startswith("OpenAPI-Generator/")
    assert " kcache/" in own


def test_killed_children_count_in_the_report_and_the_status(python, fake_apiserver, status):
    code = f"""{POLLER}
poll(1)
for _ in range(70):
    if not os.fork():
        poll(2)
        os.kill(os.getpid(), signal.SIGKILL)
    os.wait()
sys.modules["kr8s"] = sys
"""
    said = python(code, KCACHE="on", KCACHE_REPORT="1").stderr
    assert "caches answered 0 of 141 reads and watches. The server got 141 requests" in said
    assert "cannot serve kr8s inside a process; use `kcache run`" in said
    assert (status()["totals"]["requests"], status()["processes"]) == (
        len(fake_apiserver.requests),
        [],
    )
    assert len(list(Path(os.environ["KCACHE_RUNTIME_DIR"]).rglob("*.counts"))) < 20


async def test_one_scrape_covers_all_processes(on_fake, install, python, monkeypatch):
    await asyncio.to_thread(python, f"{POLLER}poll(3)", KCACHE="auto")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("KCACHE_METRICS", str(port := taken.getsockname()[1]))
        install()
        await on_fake.write("default")

    async def scrape():
        try:
            async with aiohttp.request("GET", f"http://127.0.0.1:{port}/metrics") as reply:
                return await reply.text()
        except aiohttp.ClientConnectionError:
            return None

    await until(scrape)
    lines = (await scrape()).splitlines()
    assert 'kcache_all_requests_total{resource="namespaces"} 3' in lines
    assert 'kcache_all_requests_total{resource="configmaps"} 1' in lines
    (registry := CollectorRegistry()).register(Collector(kcache))
    assert b"kcache_writes_total" in generate_latest(registry)


@pytest.mark.parametrize(("saved", "said"), [(3, "saving of 20,000"), (0, "cost of 40,000")])
def test_the_report_adds_up_its_resources(saved, said):
    counts = Counter({("saved_requests", "pods", ""): saved, ("spent_requests", "nodes", ""): 2})
    assert f"Caches came to a net {said} in weight." in report(counts).splitlines()


def test_names_stay_text():
    name = 'a"\\\n\x1b[2J'
    own = board.Board("auto")
    own.add(("live_reads", name, "miss"), 1)
    for entries in (board.entries(), own.close() or board.entries()):
        assert "\x1b" not in report(board.total(entries))
        families = {each.name: each for each in text_string_to_metric_families(exposition(entries))}
        (sample,) = families["kcache_all_live_reads"].samples
        assert sample.labels["resource"].startswith('a"\\')


def test_settings_come_from_the_environment(monkeypatch):
    settings = {"MAX_STALENESS": "10", "QPS": "5", "MAX_WATCHES": "3", "DISCOVERY_CACHE": "off"}
    for name, value in (settings | {"METRICS": "[::1]:9"}).items():
        monkeypatch.setenv(f"KCACHE_{name}", value)
    monkeypatch.setenv("KCACHE", " Shadow, -pods,secrets@shop ")
    options = options_from_environment()
    assert (options.shadow, options.excluded, options.auto.max_watches) == (True, ["pods"], 3)
    assert options.explicit == [kcache.Cached("secrets", namespace="shop")]
    assert (options.max_staleness, options.throttle.qps, options.discovery_cache) == (10, 5, None)
    assert metrics_address() == ("::1", 9)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("KCACHE", "-pods"),
        ("KCACHE", "auto,off"),
        ("KCACHE", "pods@-"),
        ("KCACHE_MAX_STALENESS", "10s"),
        ("KCACHE_RETRIES", "-1"),
        ("KCACHE_TRUST_MISSES", "maybe"),
        ("KCACHE_METRICS", "70000"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"^{name}='{value}': .*$"):
        options_from_environment(), metrics_address()


@pytest.mark.parametrize("clashes", [False, True])
def test_injection_lets_the_programs_own_packages_win(python, tmp_path, clashes):
    """Under -S, with the installed packages added by hand, no .pth file runs."""
    (tmp_path / "sitecustomize.py").write_text("print('own')")
    if clashes:
        (found := tmp_path / "cachetools-1.0.dist-info").mkdir()
        (found / "METADATA").write_text("Name: cachetools\nVersion: 1.0\n")
    bootstrap = Path(kcache.__file__).with_name("bootstrap")
    path = os.pathsep.join(map(str, [bootstrap, tmp_path, sysconfig.get_path("purelib")]))
    count = "import kcache; print(kcache.statistics().requests.total)"
    code = f"import sitecustomize\n{POLLER}poll(1)\n{count}"
    done = python(code, "-S", KCACHE="auto", PYTHONPATH=path)
    assert done.stdout.split() == ["own", "0" if clashes else "1"]
    assert done.stderr.count("the program has 1.0; running uncached\n") == clashes


def test_the_injected_command_works_with_kcache_off(tmp_path):
    bootstrap = Path(kcache.__file__).with_name("bootstrap")
    path = os.pathsep.join([str(bootstrap), sysconfig.get_path("purelib")])
    environment = os.environ | {"KCACHE": "off", "PYTHONPATH": path}
    venv.create(tmp_path, symlinks=True)
    command = [tmp_path / "bin/python", "-m", "kcache", "status", "-o", "json"]
    said = subprocess.check_output(command, env=environment, cwd=tmp_path)
    assert json.loads(said)["processes"] == []

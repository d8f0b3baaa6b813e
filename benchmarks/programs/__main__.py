"""What unmodified programs ask of a real apiserver, stock and then with kcache.

make bench-programs ARGS="[--only airflow_triggers] [--modes auto run] [--neighbours 300]"

It needs an idle machine. A program that is short of CPU polls less often, and Airflow then misses
the Events of pods that start before its first look, with or without kcache.
"""

import argparse
import asyncio
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from kubernetes_asyncio import client

from benchmarks.drain_meters import USER, Audit, Relay
from benchmarks.programs.cluster import Simulation, prepare
from kcache.testing import ControlPlane
from kcache.testing.programs import install_root
from kcache.transport.traffic import weight

DRIVERS = Path(__file__).parent / "drivers"
LONGEST_RUN = 300


class Program(NamedTuple):
    """A driver, and the virtual environment that it runs in."""

    title: str
    venv: str
    tasks: int
    makes_its_own: bool = True
    """Whether it creates the objects that it follows."""
    modes: tuple[str, ...] = ("auto",)
    """The ways in which kcache can serve it. The chart shows the last."""


_BOTH, _PROXY = ("auto", "run"), ("run",)
PROGRAMS = {
    "airflow_triggers": Program("Airflow triggerer, {} pods", "airflow", 100, makes_its_own=False),
    "airflow_pod_manager": Program("Airflow PodManager, {} pods", "airflow", 50),
    "dagster_jobs": Program("Dagster, {} Jobs", "dagster", 50),
    "metaflow_tasks": Program("Metaflow, {} processes", "metaflow", 10, modes=_BOTH),
    "prefect_jobs": Program("Prefect, {} Jobs", "prefect", 25),
    "kubespawner_servers": Program("KubeSpawner, {} servers", "kubespawner", 50),
    "sidecar_watch": Program("k8s-sidecar's pattern, {} dashboards", "patterns", 20),
    "launch_wait": Program("SkyPilot's launch wait, {} pods", "patterns", 16),
    "kopf_timers": Program("kopf, {} timers", "patterns", 30),
    "celery_tasks": Program("Celery, {} children", "patterns", 60, modes=_BOTH),
    "kubectl_loop": Program("A shell loop over kubectl, {} pods", "patterns", 20, False, _PROXY),
    "luigi_jobs": Program("Luigi, {} Jobs", "luigi", 20, modes=_PROXY),
    "kr8s_poller": Program("A poller on kr8s, {} pods", "clients", 20, False, _PROXY),
    "lightkube_poller": Program("A poller on lightkube, {} pods", "clients", 20, False, _PROXY),
    "ansible_playbook": Program("Ansible, {} tasks", "ansible", 8, modes=_PROXY),
    "helm_upgrades": Program("helm, {} upgrades", "patterns", 3, modes=_PROXY),
}
MODES = {"stock": "stock", "auto": "KCACHE=auto", "shadow": "KCACHE=shadow", "run": "kcache run"}


class Run(NamedTuple):
    """What one run of a program did, and how it ended."""

    outcomes: dict
    reads: Counter
    """By verb and resource. All that kcache adds counts here, its reviews too."""
    writes: int
    seconds: float
    stderr: str
    cpu_seconds: float
    """With its children's, and without its imports."""
    bytes: int
    """Of all replies on the wire, with TLS."""
    status: dict
    """What `kcache status` said afterwards."""

    @property
    def requests(self):
        return self.reads.total() + self.writes

    @property
    def weight(self):
        return weight(self.requests, self.bytes)


def helm_folder():
    """Where helm is. If it is nowhere, it is installed beside the control plane."""
    prefix = install_root() / "helm"
    if found := shutil.which("helm") or shutil.which("helm", path=prefix / "bin"):
        return Path(found).parent
    install = ["micromamba", "create", "-yq", "-p", prefix, "-c", "conda-forge", "kubernetes-helm"]
    subprocess.run(install, check=True)
    return prefix / "bin"


def environment(plane, name, url, home):
    """Nothing of the developer's, and no telemetry."""
    kubeconfig = json.loads(plane.kubeconfig.read_text()) | {"current-context": USER}
    kubeconfig["clusters"][0]["cluster"]["server"] = url
    (home / "kubeconfig").write_text(json.dumps(kubeconfig))
    tools = helm_folder() if name == "helm_upgrades" else plane.kubectl.parent
    return {
        "PATH": f"{tools}{os.pathsep}{os.defpath}",
        "HOME": str(home),
        "TMPDIR": str(home),
        "LANG": "C.UTF-8",
        "KUBECONFIG": str(home / "kubeconfig"),
        "KCACHE_RUNTIME_DIR": str(home),
        "USER": USER,
        "DO_NOT_TRACK": "1",
        "SCARF_ANALYTICS": "false",
        "DAGSTER_DISABLE_TELEMETRY": "1",
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_ALLOW_EPHEMERAL_MODE": "false",
    }


async def next_message(process, errors):
    """The outcomes so far, and the seconds of CPU."""
    async for line in process.stdout:
        if line.startswith(b"BENCHMARK "):
            return json.loads(line.removeprefix(b"BENCHMARK "))
    await process.wait()
    raise RuntimeError(f"the program ended early:\n{errors.read_text()[-3000:]}")


async def run(plane, folder, name, tasks, python, mode, options):
    namespace = f"{name.replace('_', '-')}-{mode}"
    settings = {"KCACHE": mode} if mode in ("auto", "shadow") else {}
    settings |= {"KCACHE_REPORT": "1"} if options.explain and mode != "stock" else {}
    prefix = [sys.executable, "-m", "kcache", "run", "--"] if mode == "run" else []
    (home := folder / namespace).mkdir()
    errors, audit_log = home / "stderr", folder / "audit.log"
    async with (
        client.ApiClient(plane.configuration) as api,
        Relay(plane.url) as relay,
        asyncio.TaskGroup() as group,
    ):
        await prepare(api, namespace, USER)
        simulation = Simulation(api, namespace, options.running)
        await simulation.add_neighbours(options.neighbours)
        simulating = group.create_task(simulation.run())
        variables = environment(plane, name, relay.url, home)
        command = *prefix, python, DRIVERS / f"{name}.py", namespace, str(tasks)
        if options.warm:
            await asyncio.to_thread(rehearse, command, variables | settings, home)
        offset, relay.bytes = audit_log.stat().st_size if audit_log.exists() else 0, 0
        with errors.open("w") as stderr:
            process = await asyncio.create_subprocess_exec(
                *command,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=stderr,
                env=variables | settings,
                cwd=home,
                limit=2**24,
            )
        try:
            async with asyncio.timeout(LONGEST_RUN):
                _, cpu_before = await next_message(process, errors)
                for number in () if PROGRAMS[name].makes_its_own else range(tasks):
                    await simulation.create_pod(f"task-{number}")
                began = time.monotonic()
                simulation.start.set()
                process.stdin.write(b"\n")
                outcomes, cpu = await next_message(process, errors)
                await process.communicate()
        finally:
            simulating.cancel()
            if process.returncode is None:
                process.kill()
                await process.wait()
    seconds = time.monotonic() - began
    reads, writes = count_requests(audit_log, offset)
    stderr, cpu, status = errors.read_text(), cpu - cpu_before, kcache_status(variables)
    return Run(outcomes, reads, writes, seconds, stderr, cpu, relay.bytes, status)


def rehearse(command, variables, home):
    """Fill the caches that a tool keeps on disk. Only Ansible and helm can be run twice."""
    settings = {"env": variables, "cwd": home, "timeout": LONGEST_RUN}
    subprocess.run(command, input=b"\n", capture_output=True, check=True, **settings)


def kcache_status(variables):
    command = [sys.executable, "-m", "kcache", "status", "-o", "json"]
    return json.loads(subprocess.check_output(command, env=variables))


def count_requests(audit_log, offset):
    reads, writes = Counter(), 0
    for entry in map(json.loads, audit_log.read_bytes()[offset:].splitlines()):
        if entry["stage"] == "RequestReceived":
            about = entry.get("objectRef", {"resource": "discovery"})
            resource = "/".join(filter(None, [about["resource"], about.get("subresource")]))
            if entry["verb"] in ("get", "list", "watch") or resource == "selfsubjectreviews":
                reads[f"{entry['verb']} {resource}"] += 1
            else:
                writes += 1
    return reads, writes


def compare(title, stock, cached, mode, explain):
    """Print one program's figures. Returns whether it did the same both times."""
    different = [task for task, then in stock.outcomes.items() if then != cached.outcomes[task]]
    ratio = stock.reads.total() / cached.reads.total()
    verdict = f"{len(different)} outcomes DIFFER" if different else "the same outcomes"
    print(f"\n{title}: {ratio:.1f} times fewer reads and watches, {verdict}")
    print(f"  {stock.weight / cached.weight:.2f} times lighter, with writes and bytes")
    for label, each in (("stock", stock), (MODES[mode], cached)):
        kinds = ", ".join(f"{count} {kind}" for kind, count in each.reads.most_common())
        rest = f"{each.writes} writes; {each.bytes:,} bytes; weight {each.weight:,}; "
        rest += f"{each.seconds:.0f} s, {each.cpu_seconds:.1f} s of CPU"
        print(f"  {label:<12}{each.reads.total():>6} ({kinds}); {rest}")
    for task in different[:3] or list(stock.outcomes)[-1:]:
        print(
            f"  {task}: {stock.outcomes[task]}\n  {'cached':>{len(task)}}: {cached.outcomes[task]}"
        )
    print(cached.stderr[-6000:] if explain else "", end="", flush=True)
    return not different


def compare_forecast(stock, shadow, auto):
    """Print what shadow mode said would be saved, beside what then was."""
    totals = shadow.status["totals"]
    for measure in ("requests", "bytes", "weight"):
        saved = getattr(stock, measure) - getattr(auto, measure)
        if measure == "weight":
            forecast = totals["net_weight"]
        else:
            forecast = totals[f"saved_{measure}"] - totals[f"spent_{measure}"]
        error = f"{forecast / saved - 1:+.1%}" if saved else "nothing to compare"
        print(
            f"  {measure} saved: {saved:,}; shadow's forecast: {forecast:,} ({error})", flush=True
        )


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--tasks", type=int, help="in place of each program's own number")
    parser.add_argument("--modes", nargs="+", choices=list(MODES)[1:], help="in place of its own")
    parser.add_argument("--neighbours", type=int, default=0, help="changing pods that are not read")
    parser.add_argument("--running", type=float, default=20, help="seconds for which a pod runs")
    parser.add_argument("--warm", action="store_true", help="count a second run in the same home")
    parser.add_argument("--venvs", type=Path, default=Path(".venv-programs"))
    parser.add_argument("--explain", action="store_true", help="show why reads stayed live")
    parser.add_argument("--chart", type=Path, help="where to draw the counts, as SVG")
    parser.add_argument("--figures", type=Path, help="JSON in which several runs add up to a chart")
    options = parser.parse_args()
    has_figures = options.figures and options.figures.exists()
    figures, same = json.loads(options.figures.read_text()) if has_figures else {}, True
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        async with ControlPlane(apiserver_flags=Audit(folder).flags) as plane:
            for name in options.only:
                program = PROGRAMS[name]
                python = options.venvs.absolute() / program.venv / "bin/python"
                tasks = options.tasks or program.tasks
                title, runs = program.title.format(tasks), {}
                for mode in ("stock", *(options.modes or program.modes)):
                    runs[mode] = await run(plane, folder, name, tasks, python, mode, options)
                    if mode != "stock":
                        same &= compare(title, runs["stock"], runs[mode], mode, options.explain)
                if "shadow" in runs and "auto" in runs:
                    compare_forecast(runs["stock"], runs["shadow"], runs["auto"])
                if (mode := program.modes[-1]) in runs:
                    pair = [[runs[each].requests, runs[each].bytes] for each in ("stock", mode)]
                    figures[title] = [MODES[mode], *pair]
                if options.figures:
                    options.figures.write_text(json.dumps(figures))
    if options.chart:
        from benchmarks.programs.chart import draw

        draw(figures, options.chart)
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))

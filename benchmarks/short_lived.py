"""What KCACHE=auto costs processes that are too short to gain from it.

python -m benchmarks.short_lived [--seconds 40]
"""

import argparse
import random
import resource
import statistics
import subprocess
import sys
import time

from benchmarks.report import duration, goals, mib, span, table
from kcache.testing import ControlPlane

_SYNC = """
import time
from kubernetes import client, config
config.load_kube_config()
def task(_=None):
    core = client.CoreV1Api()
    core.list_node()
    core.patch_namespace("default", {"metadata": {}})
    for _ in range(READS):
        core.read_namespace("default")
        time.sleep(PAUSE)
"""
_POOL = """
import multiprocessing
client.CoreV1Api
with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
    pool.map(task, range(10), chunksize=1)
"""
_ASYNC = """
import asyncio
from kubernetes_asyncio import client, config
async def main():
    await config.load_kube_config()
    async with client.ApiClient() as api:
        await client.CoreV1Api(api).list_node()
        await client.CoreV1Api(api).read_namespace("default")
asyncio.run(main())
"""
# Not the parent's ru_maxrss, which on Linux starts from the parent's own size.
_EPILOGUE = """
print([line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")][0])
"""
SCRIPTS = {
    "No client": "",
    "One shot, kubernetes": f"READS, PAUSE = 1, 0{_SYNC}task()",
    "One shot, kubernetes-asyncio": _ASYNC,
    "10 polls with no pause": f"READS, PAUSE = 10, 0{_SYNC}task()",
    "10 polls 0.2 s apart": f"READS, PAUSE = 10, 0.2{_SYNC}task()",
    "10 forks, each 3 polls with no pause": f"READS, PAUSE = 3, 0{_SYNC}{_POOL}",
    "10 forks, each 10 polls with no pause": f"READS, PAUSE = 10, 0{_SYNC}{_POOL}",
    "10 forks, each 10 polls 0.2 s apart": f"READS, PAUSE = 10, 0.2{_SYNC}{_POOL}",
}


def measure(python, script, environment):
    """Seconds, seconds of CPU with the children's, and the peak in MiB."""
    began, before = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = subprocess.check_output([python, "-c", script + _EPILOGUE], env=environment, timeout=300)
    seconds, after = time.monotonic() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    return seconds, sum(after[:2]) - sum(before[:2]), int(peak) / 1024


def compare(python, script, environments, seconds):
    """Each one's figures, from turns in changing order. Noise only adds, hence lower quartiles."""
    turns, end = [(each, []) for each in environments], time.monotonic() + seconds
    while time.monotonic() < end or len(turns[0][1]) < 3:
        for environment, runs in random.sample(turns, len(turns)):
            runs.append(measure(python, script, environment))
    return [
        [statistics.quantiles(column)[0] for column in zip(*runs, strict=True)] for _, runs in turns
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=40, help="for each script")
    parser.add_argument("--python", default=sys.executable, help="one with kcache installed")
    options = parser.parse_args()
    with ControlPlane() as plane:
        stock = {"KUBECONFIG": str(plane.kubeconfig), "HOME": str(plane.kubeconfig.parent)}
        cached = stock | {"KCACHE": "auto"}
        check = "import sys; assert 'kcache' in sys.modules, 'kcache.pth is not installed'"
        subprocess.run([options.python, "-c", check], env=cached, check=True)
        figures = {
            title: compare(options.python, script, [stock, cached], options.seconds)
            for title, script in SCRIPTS.items()
        }
    more = {
        title: [ours - base for base, ours in zip(*pair, strict=True)]
        for title, pair in figures.items()
    }
    table(
        ["Script", "Stock", "More time", "More CPU", "More memory"],
        [
            [title, duration(figures[title][0][0]), duration(seconds), duration(cpu), mib(peak)]
            for title, (seconds, cpu, peak) in more.items()
        ],
    )
    delays = [seconds for title, (seconds, *_) in more.items() if title.startswith("One shot")]
    measured = f"{span(delays, duration)} more"
    goals([("A one-shot script, `KCACHE=auto`", "0.3 s more", measured, max(delays) <= 0.3)])


if __name__ == "__main__":
    main()

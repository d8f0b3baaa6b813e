"""What KCACHE=auto costs processes that are too short to gain from it.

python -m tests.benchmarks.short_lived [--rounds 15]
"""

import argparse
import resource
import statistics
import subprocess
import sys
import time

from kcache.testing import ControlPlane

_SYNC = """
from kubernetes import client, config
config.load_kube_config()
def task(_=None):
    core = client.CoreV1Api()
    core.list_node()
    core.patch_namespace("default", {"metadata": {}})
    for _ in range(READS):
        core.read_namespace("default")
"""
_POOL = """
import multiprocessing
client.CoreV1Api
with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
    pool.map(task, range(20), chunksize=1)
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
    "One shot, kubernetes": f"READS = 1{_SYNC}task()",
    "One shot, kubernetes-asyncio": _ASYNC,
    "One shot that polls 10 times": f"READS = 10{_SYNC}task()",
    "A fork for each of 20 tasks, 3 polls": f"READS = 3{_SYNC}{_POOL}",
    "A fork for each of 20 tasks, 10 polls": f"READS = 10{_SYNC}{_POOL}",
}


def measure(python, script, environment):
    """Seconds, seconds of CPU with the children's, and the peak in MiB."""
    began, before = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = subprocess.check_output([python, "-c", script + _EPILOGUE], env=environment, timeout=300)
    seconds, after = time.monotonic() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    return seconds, sum(after[:2]) - sum(before[:2]), int(peak) / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--python", default=sys.executable, help="one with kcache installed")
    options = parser.parse_args()
    with ControlPlane() as plane:
        stock = {"KUBECONFIG": str(plane.kubeconfig), "HOME": str(plane.kubeconfig.parent)}
        cached = stock | {"KCACHE": "auto"}
        check = "import sys; assert 'kcache' in sys.modules, 'kcache.pth is not installed'"
        subprocess.run([options.python, "-c", check], env=cached, check=True)
        for title, script in SCRIPTS.items():
            rounds = [
                [measure(options.python, script, environment) for environment in (stock, cached)]
                for _ in range(options.rounds)
            ]
            print(title)
            for column, label in enumerate(("seconds", "seconds of CPU", "MiB")):
                base = statistics.median(pair[0][column] for pair in rounds)
                ratio = statistics.median(pair[1][column] / pair[0][column] for pair in rounds)
                print(f"  {label:<15} stock {base:7.3f}   KCACHE=auto {ratio - 1:+.1%}", flush=True)


if __name__ == "__main__":
    main()

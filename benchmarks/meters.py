"""Measures one process from the inside. Linux only, for /proc."""

import asyncio
import contextlib
import gc
import json
import subprocess
import sys
import time
from pathlib import Path


def memory(field="VmRSS", pid="self"):
    """In MiB."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024


def _reset_peak():
    Path("/proc/self/clear_refs").write_text("5")


@contextlib.asynccontextmanager
async def measuring(baseline=None):
    """Yields a dict that gets `cpu`, `held`, `peak` and `stall` when the block ends."""
    result, stall = {}, 0.0

    async def tick():
        nonlocal stall
        while True:
            before = time.perf_counter()
            await asyncio.sleep(0.005)
            stall = max(stall, time.perf_counter() - before - 0.005)

    gc.collect()
    _reset_peak()
    baseline, began = baseline or memory(), time.process_time()
    ticker = asyncio.create_task(tick())
    await asyncio.sleep(0)
    yield result
    result["cpu"] = time.process_time() - began
    await asyncio.sleep(0.01)
    ticker.cancel()
    gc.collect()
    result |= {"held": memory() - baseline, "peak": memory("VmHWM") - baseline, "stall": stall}
    result["baseline"] = baseline


def in_own_process(module, function, *arguments):
    """Run an async function of a benchmark module in a fresh interpreter, and give its result."""
    script = (
        f"import asyncio, json, os, sys; from benchmarks.{module} import {function} as f;"
        "run = asyncio.new_event_loop().run_until_complete;"
        "print(json.dumps(run(f(*json.loads(sys.argv[1])))), flush=True); os._exit(0)"
    )
    command = [sys.executable, "-c", script, json.dumps(arguments, default=str)]
    return json.loads(subprocess.check_output(command, timeout=3600).splitlines()[-1])

"""The operator in docs/operators.md, run as that page says."""

import asyncio
import contextlib
import os
import re
import sys
from pathlib import Path

from kubernetes_asyncio import client

from tests.support import until

PAGE = (Path(__file__).parent.parent / "docs/operators.md").read_text().partition("## With kopf")[2]
# Appended, to show where the handlers' reads were answered.
REPORT = """
@kopf.on.cleanup()
async def report(memo, **_):
    print("health:", await health(memo=memo), "live:", dict(memo.api.statistics().live_reads))
"""


async def test_the_documented_operator_reads_from_the_cache(cluster, namespace, tmp_path):
    script, log = tmp_path / "counter.py", tmp_path / "log"
    script.write_text(re.search(r"```python\n(.*?)```", PAGE, re.S)[1] + REPORT)
    async with client.ApiClient(cluster.configuration) as api:
        core = client.CoreV1Api(api)
        for name, config in {"a": "m0", "b": "m0", "c": "m1"}.items():
            metadata = {"name": name, "labels": {"example.com/config": config}}
            body = {"metadata": metadata, "spec": {"ports": [{"port": 80}]}}
            await core.create_namespaced_service(namespace, body)
        for number in range(3):
            metadata = {"name": f"m{number}", "labels": {"example.com/counted": "true"}}
            await core.create_namespaced_config_map(namespace, {"metadata": metadata})

        async def counted():
            assert kopf.returncode is None, log.read_text()
            maps = (await core.list_namespaced_config_map(namespace)).items
            counts = [(each.metadata.annotations or {}).get("example.com/users") for each in maps]
            return counts == ["2", "1", "0"]

        with log.open("wb") as output:
            kopf = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "kopf", "run", "--standalone", "-n", namespace, script),
                env=os.environ | {"KUBECONFIG": str(cluster.kubeconfig)},
                stdout=output,
                stderr=output,
            )
        try:
            await until(counted)
            kopf.terminate()
            assert await kopf.wait() == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                kopf.kill()
            await kopf.wait()
    assert "'hits': 3} live: {}" in log.read_text()
    assert not re.search("Traceback|Unclosed", log.read_text())

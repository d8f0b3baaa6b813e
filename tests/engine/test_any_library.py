"""The engine needs nothing of a client library but a backend and a codec."""

import json
import subprocess
import sys
from pathlib import Path

from tests.support import config_map


def test_the_engine_runs_over_a_backend_of_a_few_lines(fake_apiserver):
    typed = {"apiVersion": "v1", "kind": "ConfigMap"}
    fake_apiserver.objects.create(typed | config_map("settings", v="1"))
    configuration = fake_apiserver.configuration
    script = Path(__file__).with_name("tiny_client.py")
    command = [sys.executable, script, configuration.host, configuration.api_key["BearerToken"]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.stderr == ""
    before, after, hits, packages = json.loads(done.stdout)
    assert (before, after) == ({"v": "1"}, {"v": "2"})
    assert hits >= 1
    assert not {"aiohttp", "kubernetes", "kubernetes_asyncio", "urllib3"} & set(packages)

"""The programs in the docs of controllers, elections, fleets and metrics, run as written."""

import asyncio
import re
from pathlib import Path

import pytest

from tests.controller.support import running
from tests.support import until

DOCS = Path(__file__).parents[2] / "docs"
DEPLOYMENT = {
    "apiVersion": "apps/v1",
    "kind": "Deployment",
    "metadata": {"name": "web", "namespace": "default"},
    "spec": {"replicas": 3, "selector": {}, "template": {}},
}


@pytest.mark.parametrize(
    ("page", "output"),
    [
        ("controllers", "default/web wants 3"),
        ("leader-election", "only the leader sees default"),
        ("fleet", "admin has 0 nodes\nalice is missing"),
        ("metrics", "kcache_informer_objects{"),
    ],
)
async def test_the_page_s_code_runs(page, output, fake_apiserver, monkeypatch, capsys):
    fake_apiserver.objects.seed(DEPLOYMENT)
    monkeypatch.setenv("KUBECONFIG", str(fake_apiserver.kubeconfig))
    monkeypatch.setattr(asyncio, "run", (programs := []).append)
    for block in re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.S):
        exec(block, {})
    (program,), printed = programs, []
    async with running(program):
        await until(lambda: printed.append(capsys.readouterr().out) or output in "".join(printed))

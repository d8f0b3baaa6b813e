"""The docs' code runs, their links lead somewhere, and the reference lists what is public."""

import ast
import asyncio
import importlib
import inspect
import re
from pathlib import Path

import pytest

import kcache

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])
# Programs that run until stopped, which the tests of their own subjects start and observe.
RUN_ELSEWHERE = {"controllers", "leader-election", "fleet", "metrics", "kopf"}
PUBLIC = ["kcache", *(f"kcache.{name}" for name in kcache._SUBPACKAGES)]
CLUSTER = """
{apiVersion: v1, kind: Node, metadata: {name: node-1}}
---
{apiVersion: v1, kind: Node, metadata: {name: empty}}
---
apiVersion: v1
kind: Pod
metadata: {name: web-0, namespace: shop, labels: {app: web}}
spec: {nodeName: node-1, containers: [{name: web, image: nginx}]}
status: {phase: Running}
"""


def blocks():
    for page in PAGES:
        found = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
        for number, code in enumerate(() if page.stem in RUN_ELSEWHERE else found):
            marks = [pytest.mark.real] if "ControlPlane(" in code else []
            yield pytest.param(code, id=f"{page.stem}-{number}", marks=marks)


@pytest.mark.parametrize("code", list(blocks()))
def test_the_code_runs(code, fake_apiserver, monkeypatch):
    kubeconfig = str(fake_apiserver.kubeconfig)
    monkeypatch.setenv("KUBECONFIG", kubeconfig)
    monkeypatch.setattr(
        "kubernetes_asyncio.config.kube_config.KUBE_CONFIG_DEFAULT_LOCATION", kubeconfig
    )
    monkeypatch.setattr("kubernetes_asyncio.client.Configuration._default", None)
    fake_apiserver.objects.load(CLUSTER)
    compiled = compile(code, "<docs>", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    scope = {"__name__": "__main__"}

    async def with_client(run, **options):
        async with kcache.ApiClient(fake_apiserver.configuration, **options) as scope["api"]:
            await run(scope["api"])

    if compiled.co_flags & inspect.CO_COROUTINE:
        asyncio.run(with_client(lambda api: eval(compiled, scope)))
    else:
        exec(compiled, scope)
    if "drain" in scope:
        asyncio.run(with_client(lambda api: scope["drain"](api, "empty")))
        assert fake_apiserver.objects.get("nodes", "empty")["spec"]["unschedulable"]
    for test in [value for name, value in scope.items() if name.startswith("test_")]:
        (options,) = [mark.kwargs for mark in test.pytestmark if mark.name == "kcache_client"]
        fake_apiserver.objects.delete("pods", "web-0", "shop", grace_period=0)
        asyncio.run(with_client(lambda api, test=test: test(fake_apiserver, api), **options))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    assert page.name == "README.md" or f"(docs/{page.name})" in (ROOT / "README.md").read_text()


@pytest.mark.parametrize("name", PUBLIC)
def test_the_reference_lists_exactly_what_is_public(name):
    module = importlib.import_module(name)
    text = (ROOT / "docs/reference.md").read_text()
    section = text.partition(f"\n## `{name}`\n")[2].partition("\n## ")[0]
    first_cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    listed = {found for cell in first_cells for found in re.findall(r"`(?:await )?(\w+)[`(]", cell)}
    assert listed == set(module.__all__)
    assert all(getattr(module, each) for each in listed)

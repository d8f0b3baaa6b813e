"""The docs' code runs, as CONTRIBUTING.md describes, and the reference covers what is public."""

import ast
import asyncio
import contextlib
import inspect
import io
import re
import subprocess
import sys
from pathlib import Path

import pytest
from sybil import Sybil
from sybil.evaluators.python import pad
from sybil.parsers.markdown import CodeBlockParser, SkipParser
from sybil.parsers.markdown.lexers import DirectiveInHTMLCommentLexer

import kcache
from tests.support import until

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
PUBLIC_MODULES = re.findall(r"^## (\S+)", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)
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
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: default}
spec:
  replicas: 3
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec: {containers: [{name: web, image: nginx}]}
"""


class PageRunner:
    """Runs the Python blocks of one page against a fake apiserver."""

    def __init__(self, server, folder):
        self._server, self._folder, self._expected_output = server, folder, ""

    def run(self, page):
        parsers = [CodeBlockParser("python", self._run_block), SkipParser(), self._parse_prints]
        document = Sybil(parsers).parse(page)
        document.namespace |= {"__name__": "__main__", "server": self._server}
        for example in document.examples():
            example.evaluate()

    def _parse_prints(self, document):
        for region in DirectiveInHTMLCommentLexer("prints")(document):
            region.parsed, region.evaluator = region.lexemes["arguments"], self._expect_output
            yield region

    def _expect_output(self, example):
        self._expected_output = example.parsed

    def _run_block(self, example):
        if re.search(r"^(async )?def test_", example.parsed, re.MULTILINE):
            return self._run_tests(example.parsed)
        expected, self._expected_output = self._expected_output, ""
        source = pad(example.parsed, example.line + example.parsed.line_offset)
        code = compile(source, example.path, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        with contextlib.redirect_stdout(io.StringIO()) as output, pytest.MonkeyPatch.context() as m:
            if expected:
                m.setattr(asyncio, "run", _run_until(lambda: expected in output.getvalue()))
            if code.co_flags & inspect.CO_COROUTINE:
                asyncio.run(self._run_with_client(code, example.namespace))
            else:
                exec(code, example.namespace)
        assert expected in output.getvalue()

    async def _run_with_client(self, code, namespace):
        async with kcache.ApiClient(self._server.configuration) as namespace["api"]:
            await eval(code, namespace)

    def _run_tests(self, source):
        (self._folder / "test_example.py").write_text(source)
        subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=self._folder, check=True)


def _run_until(is_done, run=asyncio.run):
    """An `asyncio.run` that cancels its program once `is_done()`."""

    async def supervise(program):
        task = asyncio.create_task(program)
        await until(lambda: is_done() or task.done())
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task

    return lambda program: run(supervise(program))


@pytest.mark.parametrize(
    "page", [pytest.param(page, id=page.stem) for page in PAGES if "```python" in page.read_text()]
)
def test_the_code_runs(page, fake_apiserver, monkeypatch, tmp_path):
    kubeconfig = str(fake_apiserver.kubeconfig)
    monkeypatch.setenv("KUBECONFIG", kubeconfig)
    for library in ("kubernetes", "kubernetes_asyncio"):
        # The stock loaders read KUBECONFIG when they are imported, and set a global default.
        location = f"{library}.config.kube_config.KUBE_CONFIG_DEFAULT_LOCATION"
        monkeypatch.setattr(location, kubeconfig)
        monkeypatch.setattr(f"{library}.client.Configuration._default", None)
    fake_apiserver.objects.load(CLUSTER)
    try:
        PageRunner(fake_apiserver, tmp_path).run(page)
    finally:
        kcache.uninstall()


@pytest.mark.parametrize("name", PUBLIC_MODULES)
def test_every_public_name_has_a_docstring(name):
    module = pytest.importorskip(name)
    # A dataclass without one is given its signature as its docstring.
    described = {each: getattr(module, each).__doc__ or f"{each}(" for each in module.__all__}
    assert not [each for each, text in described.items() if text.startswith(f"{each}(")]

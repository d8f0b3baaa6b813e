"""KCACHE, the exit and fork, each in a process of its own."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
_CONNECT = """
import os, sys, time
from {package} import client

def connect():
    token = dict.fromkeys(["BearerToken", "authorization"], "Bearer admin")
    return client.ApiClient(client.Configuration(host=os.environ["SERVER"], api_key=token))

def hits():
    import kcache
    return kcache.statistics().hits
"""
SYNC = (
    _CONNECT.format(package="kubernetes")
    + """
def read():
    return client.CoreV1Api(connect()).read_namespace("default")

def warm():
    before = hits()
    while hits() == before:
        read()
"""
)
ASYNC = (
    _CONNECT.format(package="kubernetes_asyncio")
    + """
import asyncio

async def read():
    async with connect() as api:
        return await client.CoreV1Api(api).read_namespace("default")

async def warm():
    before = hits()
    while hits() == before:
        await read()
"""
)


@pytest.fixture
def python(tmp_path, fake_apiserver):
    """Runs code with `kcache.pth` in a site folder of its own. Gives its output and its errors."""
    shutil.copy(ROOT / "kcache.pth", tmp_path)
    (tmp_path / "sitecustomize.py").write_text(
        f"import site\nsite.addsitedir({str(tmp_path)!r})\nsite.addsitedir({str(tmp_path)!r})"
    )

    def run(*parts, **variables):
        variables = {"KCACHE": "auto", "SERVER": fake_apiserver.url} | variables
        variables["PYTHONPATH"] = os.pathsep.join([str(tmp_path), str(ROOT)])
        command = [sys.executable, "-Wdefault", "-c", "\n".join(map(textwrap.dedent, parts))]
        done = subprocess.run(
            command, env=os.environ | variables, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip(), done.stderr

    return run


def test_a_process_without_a_client_loads_only_the_hook(python):
    code = "import sys; print(*sys.modules)"
    added = set(python(code)[0].split()) - set(python(code, KCACHE="")[0].split())
    packages = {"__future__", "kcache", "kcache.clients", "kcache.processes", "kcache.util"}
    assert added - packages == {"kcache.clients.startup", "kcache.util.stderr"}


@pytest.mark.parametrize("value", ["auto; rm", ",", "pods\nnodes", "pöds"])
def test_a_bad_value_gives_one_line(python, value):
    output, errors = python(SYNC, "print(read().kind, hits())", KCACHE=value)
    assert errors.startswith(f"kcache: KCACHE={value!a}: ")
    assert (output, errors.count("\n")) == ("Namespace 0", 1)


def test_a_misspelt_name_gives_one_line_and_the_others_are_cached(python):
    _, errors = python(SYNC, "warm()", KCACHE=" Namespaces, atuo,")
    assert errors.startswith("kcache: not caching 'atuo'")
    assert errors.count("\n") == 1


def test_an_unsupported_release_gives_one_line_and_is_left_alone(python, tmp_path):
    (tmp_path / "kubernetes/client").mkdir(parents=True)
    (tmp_path / "kubernetes/__init__.py").write_text("__version__ = '12.0.1'")
    (tmp_path / "kubernetes/client/api_client.py").write_text("class ApiClient: call_api = 7")
    code = "from kubernetes.client.api_client import ApiClient; print(ApiClient.call_api)"
    assert python(code) == (
        "7",
        "kcache: kubernetes 12.0.1 is not supported, only 29 to 37; its clients run uncached\n",
    )


_DIFFERENT_READS = """
    for number in range(10):
        client.CoreV1Api(connect()).list_namespace(label_selector=f"a={number}")
"""
_CONCURRENT_READS = """
    async def main():
        await asyncio.gather(read(), read())

    asyncio.run(main())
"""


@pytest.mark.parametrize(
    "script", [(SYNC, _DIFFERENT_READS), (ASYNC, _CONCURRENT_READS)], ids=["sync", "async"]
)
def test_a_short_script_makes_only_its_own_requests(python, fake_apiserver, script):
    assert python(*script) == ("", "")
    assert {each.verb for each in fake_apiserver.requests} in ({"get"}, {"list"})


def test_a_synchronous_program_imports_aiohttp_only_for_its_first_cache(python):
    code = """
        for step in (read, warm):
            step()
            print([name in sys.modules for name in ("aiohttp", "kubernetes_asyncio")])
    """
    assert python(SYNC, code) == ("[False, False]\n[True, False]", "")


@pytest.mark.parametrize(
    "ending",
    [
        "asyncio.run(main())",
        "import kcache\nasync def brief(): await main(); kcache.uninstall()\nasyncio.run(brief())",
        "loop = asyncio.new_event_loop(); loop.run_until_complete(main()); loop.close()",
        "import warnings\n"
        "warnings.filterwarnings('ignore', 'unclosed (event loop|<socket.*AF_UNIX)')\n"
        "asyncio.new_event_loop().run_until_complete(main())",
    ],
    ids=["run", "uninstalled last", "closed by hand", "never closed"],
)
def test_an_asyncio_program_exits_quietly(python, ending):
    main = """
        async def main():
            await warm()
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
    """
    assert python(ASYNC, main, ending) == ("", "")


def test_the_report_says_what_was_saved_and_spent(python):
    code = """
        warm()
        for _ in range(2):
            client.CoreV1Api(connect()).list_namespaced_secret("default")
    """
    _, errors = python(SYNC, code, KCACHE_REPORT="1")
    assert errors.startswith("kcache: caches answered 1 of ")
    assert "2 live  secrets  excluded: never cached automatically" in errors
    assert "namespaces: saved 1 requests" in errors


_FORK = """
    import warnings
    warnings.filterwarnings("ignore", ".*use of fork")
    run(warm)
    if not (child := os.fork()):
        assert hits() == 0
        run_in_child(warm)
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    import kcache, urllib.request
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(urllib.request.Request(
        os.environ["SERVER"] + "/api/v1/namespaces/default", b'{"metadata":{"labels":{"a":"b"}}}',
        {"Content-Type": "application/merge-patch+json"}, method="PATCH")).close()
    while "a" not in run(read).metadata.labels:
        pass
    print([(each.lists, each.events, each.errors) for each in kcache.statistics().informers])
"""


def test_a_forked_child_starts_afresh_and_leaves_the_parents_threads_be(python):
    runners = "run = run_in_child = lambda function: function()"
    assert python(SYNC, runners, _FORK) == ("[(1, 1, 0)]", "")


def test_a_forked_child_leaves_the_parents_event_loop_be(python):
    runners = """
        import warnings
        warnings.filterwarnings("ignore", "unclosed event loop")  # The child inherits it.
        warnings.filterwarnings("ignore", "unclosed <socket.*AF_UNIX")
        loop = asyncio.new_event_loop()
        # Closing it there would take the parent's sockets out of their shared epoll set.
        os.register_at_fork(after_in_child=lambda: setattr(loop, "close", lambda: None))
        run = lambda function: loop.run_until_complete(function())
        run_in_child = lambda function: asyncio.run(function())
    """
    assert python(ASYNC, runners, _FORK, "loop.close()") == ("[(1, 1, 0)]", "")

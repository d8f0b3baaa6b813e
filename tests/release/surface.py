"""Describes what kcache offers its users, one fact to a line, by public names alone.

`0.1.0.txt` is this module's output for that release. To record another, run this in its checkout:

    python -m tests.release.surface > tests/release/VERSION.txt
"""

import ast
import asyncio
import contextlib
import dataclasses
import importlib
import inspect
import io
import re
import runpy
import sys
import textwrap
import typing
from pathlib import Path
from unittest import mock

from kubernetes_asyncio import client
from prometheus_client import CollectorRegistry

import kcache
from kcache.controller import Controller, LeaderElection
from kcache.fleet import Fleet
from kcache.metrics import Collector
from kcache.testing import FakeApiServer

ROOT = Path(kcache.__file__).parent.parent
MODULES = ["", ".controller", ".drain", ".fleet", ".metrics", ".testing"]
EXAMPLES = ["batch_jobs", "drain_controller", "node_drain", "worker_spreader"]
# The other classes are only handed out, so their constructors may change.
MADE_BY_USERS = {
    *("ApiClient", "Auto", "Cached", "Throttle", "WriteBudget"),
    *("Controller", "Key", "LeaderElection", "Requeue", "WorkQueue"),
    *("Drainer", "Fleet", "Spreader", "Collector", "ControlPlane", "FakeApiServer"),
}
PROTOCOLS = {
    *("__enter__", "__aenter__", "__iter__", "__aiter__", "__anext__"),
    *("__len__", "__getitem__", "__contains__"),
}


def facts():
    return {*names(), *flags(), *asyncio.run(metrics()), *reasons()}


def names():
    modules = [importlib.import_module(f"kcache{suffix}") for suffix in MODULES]
    exported = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in modules
        for name in module.__all__
    }
    for path, value in exported.items():
        yield path
        if inspect.isclass(value):
            yield from _class(path, value, exported)
        else:
            yield from _function(path, value)


def _class(path, kind, exported):
    if kind.__name__ in MADE_BY_USERS:
        yield from _parameters(path, kind)
    public = {value: name for name, value in exported.items()}
    for base in kind.__mro__[1:-1]:
        if base in public:
            yield f"{path} is a {public[base]}"
        elif not _is_own(base) and base.__module__ != "typing":
            yield f"{path} is a {base.__name__}"
    # What the stock client has is that library's to keep.
    stock = set(_members(client.ApiClient)) if issubclass(kind, client.ApiClient) else ()
    for name in {name for base in filter(_is_own, kind.__mro__) for name in _members(base)}:
        if name not in stock and (name in PROTOCOLS or not name.startswith("_")):
            yield f"{path}.{name}"
            method = getattr(kind, name, None)
            if name not in PROTOCOLS and (inspect.isfunction(method) or inspect.ismethod(method)):
                yield from _function(f"{path}.{name}", method)
    # Snapshots hold others that have no public name, such as `Statistics.requests`.
    if dataclasses.is_dataclass(kind):
        for name, hint in _hints(kind).items():
            if typing.get_origin(hint) is typing.Literal:
                yield from (f"{path}.{name} may be {value!r}" for value in typing.get_args(hint))
            for inner in filter(dataclasses.is_dataclass, (hint, *typing.get_args(hint))):
                if inner not in public and not name.startswith("_"):
                    yield from _class(f"{path}.{name}", inner, exported)


def _is_own(kind):
    return kind.__module__.partition(".")[0] == "kcache"


def _hints(kind):
    try:
        return typing.get_type_hints(kind)
    except NameError:  # Imported only for type checkers.
        return {}


def _members(kind):
    """Those of the class itself, and the attributes that its methods assign."""
    yield from vars(kind)
    yield from inspect.get_annotations(kind)
    for method in filter(inspect.isfunction, vars(kind).values()):
        with contextlib.suppress(OSError):  # Generated methods have no source.
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method)))):
                match node:
                    case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                        yield node.attr


def _function(path, function):
    yield f"{path} is {'awaited' if inspect.iscoroutinefunction(function) else 'called'}"
    yield from _parameters(path, function)


def _parameters(path, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters):
        name = f"{path}({parameter.name})"
        if parameter.kind is parameter.VAR_POSITIONAL:
            yield f"{path}(*) is at position {position}"
        elif parameter.kind is parameter.VAR_KEYWORD:
            yield from (f"{path}({key}) is a keyword" for key in _keywords(function, parameter))
        else:
            if parameter.kind is not parameter.KEYWORD_ONLY:
                yield f"{name} is at position {position}"
            if parameter.kind is not parameter.POSITIONAL_ONLY:
                yield f"{name} is a keyword"
            if parameter.default is parameter.empty:
                yield f"{name} is required"
            else:
                yield f"{name} defaults to {_text(parameter.default)}"


def _keywords(function, parameter):
    """The keys of `**options: Unpack[Options]`; `**` if it takes any."""
    if found := re.fullmatch(r"Unpack\[(\w+)\]", str(parameter.annotation)):
        defined = inspect.unwrap(function.__init__ if inspect.isclass(function) else function)
        return defined.__globals__[found[1]].__annotations__
    if typing.get_origin(parameter.annotation) is typing.Unpack:
        return typing.get_args(parameter.annotation)[0].__annotations__
    return ["**"]


def _text(value):
    """The same for equal values, such as 5 and 5.0, and on every run."""
    if type(value) in (int, float):
        return repr(float(value))
    if isinstance(value, set | frozenset):
        return repr(sorted(value))
    return value.__name__ if inspect.isroutine(value) else repr(value)


def flags():
    programs = {f"examples/{name}.py": ROOT / "examples" / f"{name}.py" for name in EXAMPLES}
    programs["python -m kcache.testing"] = ROOT / "kcache" / "testing" / "__main__.py"
    for name, file in programs.items():
        with (
            mock.patch("sys.argv", [name, "--help"]),
            mock.patch.dict("os.environ", COLUMNS="1000", NO_COLOR="1"),
            contextlib.redirect_stdout(io.StringIO()) as usage,
            contextlib.suppress(SystemExit),
        ):
            runpy.run_path(str(file), run_name="__main__")
        for options in re.findall(r"^  (-.*?)(?:  |$)", usage.getvalue(), re.MULTILINE):
            yield from (f"{name} takes {flag}" for flag in re.findall(r"(?<!\S)-[\w-]+", options))


async def metrics():
    """Uses a little of everything, since a metric shows its labels only once it has a sample."""
    with FakeApiServer() as server:
        async with Fleet(discovery_cache=None) as fleet:
            await fleet.join("east", server.configuration)
            api = fleet["east"]
            core = client.CoreV1Api(api)
            await core.create_namespaced_config_map("default", {"metadata": {"name": "a"}})
            await api.lister("configmaps")
            server.faults.respond(429, headers={"Retry-After": "0"}, verb="get")
            with kcache.live():
                await core.read_namespaced_config_map("a", "default")
            controller = Controller(api, "configmaps", lambda key: asyncio.sleep(0), name="maps")
            election = LeaderElection(api, "leader", namespace="default")
            collector = Collector(fleet, controller, election)
            (registry := CollectorRegistry()).register(collector)
            return [
                *(f"metric {each.name} is a {each.type}" for each in collector.describe()),
                *(
                    f"metric {family.name} has the label {label}"
                    for family in registry.collect()
                    for sample in family.samples
                    for label in sample.labels
                ),
            ]


def reasons():
    """`Reason` has no public name, so it is looked for in whatever modules a client has loaded."""
    for name, module in list(sys.modules.items()):
        if name.startswith("kcache.") and name.endswith(".reads"):
            for reason in typing.get_args(getattr(module, "Reason", None)):
                yield f"live_reads has the reason {reason}"


if __name__ == "__main__":
    print(*sorted(facts()), sep="\n")

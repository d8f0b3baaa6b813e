"""Generated reads, through the stock client and through kcache: equal replies, and no request."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kubernetes_asyncio import client
from kubernetes_asyncio.client.exceptions import ApiException

import kcache
from kcache.testing import ControlPlane, FakeApiServer
from tests.population import send
from tests.support import MERGE, config_map, create_crd, new_group, pod, widget

pytestmark = pytest.mark.slow

# Their order as `namespace/name` differs from their order as pairs.
SUFFIXES = ["", "-b", "0"]
NAMES = ["a", "a-b", "a.b", "a0", "b"]
LABELS = [
    {},
    {"a": ""},
    {"a": "b"},
    {"a": "5", "in": "x"},
    {"a": "in", "x.io/y": "12"},
    {"a": "1_0"},
]
TOKENS = [*"ab5!=,()<> ", "==", "!=", " in ", " notin ", "in", "x.io/y", "-", ",,", "12", "/"]
CLAUSES = [
    *["a", "!a", "a=b", "a==5", "a!=b", "a=", "a!=", "a in (b,5)", "a notin (b)", "a in ()"],
    *["a in (,b)", "a in (b,)", "a>1", "a<11", "x.io/y>5", "in=x", "a in (in)", " a = b "],
]
METADATA = ["metadata.name=a", "metadata.name!=a-b", "metadata.name==a.b", "metadata.name="]
FIELDS = {
    "pod": [
        *["spec.nodeName=n1", "spec.nodeName=", "spec.host!=n2", "status.phase=Running"],
        *["spec.hostNetwork=false", "spec.hostNetwork=", "status.podIP=", "status.podIPs="],
        *["spec.restartPolicy=Never", "spec.schedulerName=default-scheduler", r"spec.nodeName=\,"],
        *["spec.serviceAccountName=", "status.nominatedNodeName!=", "status.podIP=192.0.2.1"],
    ],
    "node": ["spec.unschedulable=true", "spec.unschedulable=false", "spec.unschedulable=False"],
    "secret": ["type=Opaque", "type!=example.com/other"],
    "service": ["spec.type=ClusterIP", "spec.clusterIP=None"],
    "event": ["reason=Why", "source=me", "involvedObject.name=a", "type!=Normal"],
    "job": ["status.successful=0", "status.successful=1"],
    "config_map": [],
    "widget": [],
}
BAD_FIELDS = ["spec.foo=x", "metadata.name", " metadata.name=a", "metadata.name=a=b", "=", ","]
BAD_FIELDS += ["metadata.namespace=nowhere", "metadata.namespace=a/b", "metadata.name=a/b"]
CACHED = ["po", client.V1Node, "Secret", "svc", client.CoreV1Event, "jobs.batch", "configmaps"]


async def fill(api, prefix, group):
    core = client.CoreV1Api(api)
    await create_crd(api, group, list_kind="Widgets")
    for row, suffix in enumerate(SUFFIXES):
        namespace = prefix + suffix
        await core.create_namespace({"metadata": {"name": namespace}})
        base = f"/api/v1/namespaces/{namespace}"
        for column, name in enumerate(NAMES):
            n = row + column
            labels = LABELS[n % len(LABELS)]
            metadata = {"metadata": {"name": name, "labels": labels}}
            spec = {"nodeName": ["", "n1", "n2"][n % 3], "hostNetwork": n % 4 == 0}
            await send(api, "POST", f"{base}/pods", pod(name, labels, **spec))
            if n % 2:
                running = {"status": {"phase": "Running", "podIP": f"192.0.2.{n}"}}
                await send(api, "PATCH", f"{base}/pods/{name}/status", running, MERGE)
            await send(
                api, "POST", f"{base}/configmaps", config_map(name, labels, text="<é>\u2028")
            )
            kind = ["Opaque", "example.com/other"][n % 2]
            await send(api, "POST", f"{base}/secrets", metadata | {"type": kind})
            event = {"involvedObject": {"name": name, "namespace": namespace}, "reason": "Why"}
            event |= [{"source": {"component": "me"}}, {"reportingComponent": "me"}, {}][n % 3]
            await send(api, "POST", f"{base}/events", metadata | event)
            template = {"spec": pod(name, restartPolicy="Never")["spec"]}
            jobs = f"/apis/batch/v1/namespaces/{namespace}/jobs"
            await send(api, "POST", jobs, metadata | {"spec": {"template": template}})
            widgets = f"/apis/{group}/v1/namespaces/{namespace}/widgets"
            await send(api, "POST", widgets, widget(group, name, labels, size=1.5, big=2**60))
            if "." not in name:
                service = {"clusterIP": ["None", ""][n % 2], "ports": [{"port": 80}]}
                await send(api, "POST", f"{base}/services", metadata | {"spec": service})
        node = {"metadata": {"name": namespace, "labels": LABELS[row + 1]}}
        await core.create_node(node | {"spec": {"unschedulable": row == 1}})


@pytest.fixture(scope="module", params=["fake", pytest.param("real", marks=pytest.mark.real)])
def world(request):
    """A settled cluster, both clients, and a loop to run them on between examples."""
    prefix, group = "a", new_group()

    async def build(stack):
        if request.param == "real":
            # Its own, since other tests' objects may still be changing.
            server = await stack.enter_async_context(ControlPlane())
        else:
            server = await stack.enter_async_context(FakeApiServer())
        stock = await stack.enter_async_context(client.ApiClient(server.configuration_for("admin")))
        await fill(stock, prefix, group)
        cached = kcache.ApiClient(
            server.configuration_for("admin"),
            cache=[*CACHED, f"widgets.{group}"],
            trust_misses=True,
            max_staleness=3600,
            discovery_cache=None,
        )
        await stack.enter_async_context(cached)
        await cached.wait_caught_up()
        minor = int((await client.VersionApi(stock).get_code()).minor)
        return SimpleNamespace(stock=stock, cached=cached, prefix=prefix, group=group, minor=minor)

    with asyncio.Runner() as runner:
        stack = contextlib.AsyncExitStack()
        try:
            built = runner.run(build(stack))
            built.run = runner.run
            yield built
        finally:
            runner.run(stack.aclose())


def method(api, world, kind, namespace, name):
    """The generated method for a get or list, and its positional arguments."""
    if kind == "widget":
        custom, resource = client.CustomObjectsApi(api), (world.group, "v1")
        if name is not None:
            return custom.get_namespaced_custom_object, (*resource, namespace, "widgets", name)
        if namespace is None:
            return custom.list_cluster_custom_object, (*resource, "widgets")
        return custom.list_namespaced_custom_object, (*resource, namespace, "widgets")
    typed = client.BatchV1Api(api) if kind == "job" else client.CoreV1Api(api)
    if kind == "node":
        return (typed.list_node, ()) if name is None else (typed.read_node, (namespace,))
    if name is not None:
        return getattr(typed, f"read_namespaced_{kind}"), (name, namespace)
    if namespace is None:
        return getattr(typed, f"list_{kind}_for_all_namespaces"), ()
    return getattr(typed, f"list_namespaced_{kind}"), (namespace,)


async def outcome(api, world, form, kind, namespace, name, **options):
    """All that a caller can see of a reply, but for a list's own version."""
    call, arguments = method(api, world, kind, namespace, name)
    try:
        if form == "response":
            response = await call(*arguments, _preload_content=False, **options)
            body, head = await response.json(), (response.status, response.content_type)
        elif form == "http_info":
            call = getattr(call.__self__, f"{call.__name__}_with_http_info")
            body, code, headers = await call(*arguments, **options)
            head = code, headers["content-type"]
        else:
            body, head = await call(*arguments, **options), None
    except ApiException as error:
        return type(error), error.status, error.reason, json.loads(error.body)
    kind_name = type(body).__name__
    body = body if isinstance(body, dict) else body.to_dict(serialize=True)
    if "items" in body:
        assert body["metadata"].pop("resourceVersion").isdigit()
        body["metadata"]["continue"] = body["metadata"].get("continue") and "a token"
    return kind_name, head, body


def compare(world, *arguments, **options):
    """Asserts the same answer. Returns whether kcache gave it with no request."""
    expected = world.run(outcome(world.stock, world, *arguments, **options))
    before = world.cached.statistics()
    assert world.run(outcome(world.cached, world, *arguments, **options)) == expected
    after = world.cached.statistics()
    watches = [sum(each.watches for each in stats.informers) for stats in (before, after)]
    return after.hits == before.hits + 1 and (
        after.requests.total == before.requests.total or watches[0] != watches[1]
    )


FORMS = st.sampled_from(["model", "response", "http_info"])
KINDS = st.sampled_from(sorted(FIELDS))


def clauses(choices):
    return st.lists(st.sampled_from(choices), max_size=2).map(",".join)


@settings(max_examples=150)
@given(FORMS, KINDS, st.sampled_from([*SUFFIXES, "-missing"]), st.sampled_from([*NAMES, "missing"]))
def test_gets(world, form, kind, suffix, name):
    assert compare(world, form, kind, world.prefix + suffix, name)


@settings(max_examples=400)
@given(FORMS, KINDS, st.sampled_from([None, *SUFFIXES, "-missing"]), clauses(CLAUSES), st.data())
def test_lists(world, form, kind, suffix, labels, data):
    fields = data.draw(clauses(FIELDS[kind] + METADATA))
    namespace = None if suffix is None else world.prefix + suffix
    hit = compare(world, form, kind, namespace, None, label_selector=labels, field_selector=fields)
    # Servers before 1.31 refuse some of these fields, and so it is for them to answer.
    assert hit or (world.minor < 31 and (kind == "service" or "hostNetwork" in fields))


@settings(max_examples=600)
@given(st.lists(st.sampled_from(TOKENS), max_size=7).map("".join), st.booleans())
def test_any_text_as_a_label_selector(world, text, as_set):
    selector = f"a in ({text})" if as_set else text
    compare(world, "response", "config_map", world.prefix, None, label_selector=selector)


@settings(max_examples=150)
@given(KINDS, st.sampled_from([None, ""]), st.sampled_from(BAD_FIELDS), st.integers(0, 7))
def test_odd_field_selectors_and_limits(world, kind, suffix, fields, limit):
    namespace = None if suffix is None else world.prefix
    compare(world, "model", kind, namespace, None, field_selector=fields)
    assert compare(world, "model", "config_map", world.prefix, None, limit=limit)

"""What each spelling means, whatever the server's format."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kubernetes_asyncio import client

import kcache
from tests.discovery.server import FORMATS, Server, discovering
from tests.transport.simulation import simulated


class MyPod(client.V1Pod):
    pass


SPELLINGS = {
    "/api/v1/pods": ["pods", "pod", "Pod", "PO", "pods.", "pods.v1.", "pods.v1", "v1/Pod", MyPod],
    "/api/v1/events": ["events", "Event", client.CoreV1Event],
    "/apis/events.k8s.io/v1/events": ["events.events.k8s.io", client.EventsV1Event],
    "/apis/apps/v1/deployments": [
        *["deploy", "Deployment", "DEPLOYMENTS.APPS", "deploy.apps", "Deployment.v1.apps"],
        *["apps/v1/Deployment", "apps/deployments", client.V1Deployment],
    ],
    "/apis/autoscaling/v2/horizontalpodautoscalers": ["hpa", client.V2HorizontalPodAutoscaler],
    "/apis/autoscaling/v1/horizontalpodautoscalers": [
        "hpa.v1.autoscaling",
        client.V1HorizontalPodAutoscaler,
    ],
    "/apis/networking.k8s.io/v1/ingresses": ["ingress", "ingresses.networking"],
    "/apis/metrics.k8s.io/v1beta1/pods": ["pods.metrics.k8s.io", "PodMetrics"],
    "/apis/example.com/v1/deployments": ["deployments.example.com"],
    "/apis/example.com/v1/widgets": ["wd", "Widget", "widgets.example.com"],
    "/apis/example.com/v1/ips": ["ip"],  # A real name beats another resource's short one.
    "/apis/example.com/v1beta1/widgets": ["widgets.v1beta1.example.com"],
    "/apis/example.com/v1beta1/relics": ["relics"],
}


@pytest.mark.parametrize("format", FORMATS)
@simulated
async def test_spellings(format):
    for path, names in SPELLINGS.items():
        for name in names:
            async with discovering(Server(format)) as discovery:
                assert (await discovery.resolve(name)).path() == path, name


@pytest.mark.parametrize("format", FORMATS)
@simulated
async def test_api_version_and_kind(format):
    async with discovering(Server(format)) as discovery:
        assert await discovery.resolve("pod", api_version="V1") == kcache.Resource(
            group="",
            version="v1",
            plural="pods",
            kind="Pod",
            namespaced=True,
            verbs=frozenset(["get", "list"]),
            singular="pod",
            short_names=("po",),
            categories=("all",),
        )
        assert (await discovery.resolve("Gadget", api_version="other.io/v1")).group == "other.io"


@pytest.mark.parametrize("format", FORMATS)
@simulated
async def test_listing_and_categories(format):
    async with discovering(Server(format)) as discovery:
        everything = await discovery.resources()
        assert [await discovery.resolve(f"{r.plural}.{r.group}") for r in everything] == everything
        assert len(everything) == 17
        members = await discovery.resources(category="ALL")
        assert list(map(str, members)) == ["pods", "deployments.apps"]
        assert await discovery.resources(category="none") == []


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("name", "error", "words"),
    [
        ("gadget", kcache.AmbiguousResourceError, "gadgets.example.com, gadgets.other.io"),
        ("all", kcache.AmbiguousResourceError, "category; name one of pods, deployments.apps"),
        ("widgts", kcache.UnknownResourceError, "did you mean widgets.example.com"),
        ("widgets.example", kcache.UnknownResourceError, "widgets.v1.example.com"),
        ("relics.v1.example.com", kcache.UnknownResourceError, "relics.v1beta1.example.com"),
        ("pods/log", kcache.UnknownResourceError, "'pods/log'"),
        ("", kcache.UnknownResourceError, "''"),
        (client.V1Secret, kcache.UnknownResourceError, "V1Secret"),
        ("x" * 601, ValueError, "at most 600"),
        (None, TypeError, "NoneType"),
        (dict, TypeError, "not a kubernetes-asyncio model"),
    ],
    ids=lambda value: str(value)[:20],
)
@simulated
async def test_errors_say_what_to_write_instead(format, name, error, words):
    async with discovering(Server(format)) as discovery:
        await discovery.resources()  # Without aggregation, only groups already read are suggested.
        with pytest.raises(error, match=words):
            await discovery.resolve(name)


@simulated
async def test_a_model_never_means_a_crd_of_the_same_kind():
    server = Server()
    del server.apis["apps/v1"]
    async with discovering(server) as discovery:
        with pytest.raises(kcache.UnknownResourceError):
            await discovery.resolve(client.V1Deployment)


@simulated
async def test_a_place_in_a_url_is_exact():
    async with discovering(Server()) as discovery:
        assert (await discovery.find("metrics.k8s.io", "v1beta1", "pods")).kind == "PodMetrics"
        for place in [("", "v1", "pod"), ("", "v1", "Pods"), ("networking", "v1", "ingresses")]:
            with pytest.raises(kcache.UnknownResourceError):
                await discovery.find(*place)


@given(st.lists(st.sampled_from([".", "/", "..", "?", "%", "v1", "apps", "pods", "İ", "\n"])))
@simulated
async def test_no_name_reaches_a_url_or_crashes(parts):
    server = Server("legacy")
    async with discovering(server) as discovery:
        try:
            assert (await discovery.resolve("".join(parts))).plural == "pods"
        except kcache.UnknownResourceError as error:
            assert repr("".join(parts)) in str(error)
    assert {path.split("/", 2)[-1] for path in server.paths} <= {"api", "apis", *server.apis}

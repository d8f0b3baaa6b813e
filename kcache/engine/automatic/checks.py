"""What automatic caching asks the server before it starts a cache that nobody asked for."""

from __future__ import annotations

import math

import msgspec

from kcache.informers.failures import UnwatchableError
from kcache.informers.listwatch import QUEUE_TIMEOUT, ListWatch
from kcache.objects.documents import dig
from kcache.objects.resources import Resource, is_built_in
from kcache.transport.timeouts import Timeouts

_API_SERVICES = Resource(
    group="apiregistration.k8s.io",
    version="v1",
    plural="apiservices",
    kind="APIService",
    namespaced=False,
    verbs=frozenset(),
)


async def count_objects(listwatch: ListWatch) -> float:
    """The size of an unfiltered scope, for the price of one object's metadata."""
    page = await listwatch.metadata_of(listwatch.scope).list(limit=1, timeout=QUEUE_TIMEOUT)
    return math.inf if page.total is None else page.total


async def check_stored_in_etcd(listwatch: ListWatch) -> None:
    """Raise UnwatchableError for an aggregated API, whose lists need not agree with its gets."""
    resource, transport = listwatch.resource, listwatch.transport
    if is_built_in(resource.group):
        return
    path = _API_SERVICES.path(name=f"{resource.version}.{resource.group}")
    response = await transport.get(path, timeouts=Timeouts(QUEUE_TIMEOUT), retries=2)
    if response.ok:
        is_crd = not dig(msgspec.json.decode(response.body or b""), "spec", "service")
    else:  # Few users may read APIServices, but the shape of a list tells as well.
        probe = ListWatch(transport, resource, listwatch.one_name())
        is_crd = (await probe.list(timeout=QUEUE_TIMEOUT)).is_of_custom_resource
    if not is_crd:
        raise UnwatchableError(f"cannot cache {resource} unasked: an extension server serves them")

"""Says whether a workload is whole, from what the server holds now."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from kcache import ApiClient, ApiError, UnknownResourceError
from kcache.drain.failures import is_missing
from kcache.drain.pods import Owner, Pod
from kcache.drain.requests import Requests
from kcache.drain.rights import MissingRights
from kcache.drain.volumes import Document
from kcache.objects.labels import label_selector_from_spec

# Their `spec.replicas` is the number of their pods, and their `spec.selector` finds those.
_BUILT_IN = {
    ("apps/v1", "ReplicaSet"),
    ("apps/v1", "StatefulSet"),
    ("v1", "ReplicationController"),
}


@dataclass(frozen=True, slots=True)
class Workload:
    """A controller and its pods, at one moment."""

    owner: Owner
    pods: list[Pod]
    """Those that are neither terminating nor finished."""
    replicas: int | None
    """What its spec asks for, if that could be read."""
    replaces: bool
    """Whether it is of a kind that keeps up a number of pods. Other kinds may or may not."""

    def wants(self, had: int) -> int:
        """How many ready pods make it whole, if it `had` so many pods before the drain."""
        if self.replicas is None:
            return had
        # A custom resource's replicas need not all be pods of its own.
        return self.replicas if _is_built_in(self.owner) else min(self.replicas, had)

    def ready_on(self, node: str, names: Iterable[str]) -> int:
        return len({pod.name for pod in self.pods if pod.ready and pod.node == node} & set(names))

    @property
    def ready(self) -> int:
        return sum(pod.ready for pod in self.pods)

    def describe(self, wanted: int) -> str:
        text = f"{self.owner} is short, with {self.ready} of {wanted} pods ready"
        if (pod := next((each for each in self.pods if not each.ready), None)) is None:
            return f"{text}: no new pod has been made"
        return f"{text}: {pod.name} {'is not ready' if pod.node else 'has no node to run on'}"


class Workloads:
    """Reads workloads live. A controller's own status would lag behind an eviction."""

    def __init__(self, api: ApiClient, requests: Requests, missing: MissingRights) -> None:
        self._api = api
        self._requests = requests
        self._missing = missing
        self._unreadable: set[tuple[str, str]] = set()

    async def read(self, owner: Owner) -> Workload | None:
        """None if the controller is gone or going, so that it will replace nothing."""
        try:
            resource = await self._api.discovery.resolve(owner.kind, api_version=owner.api_version)
        except (UnknownResourceError, ValueError):  # An owner reference may name any kind at all.
            return None
        spec: Document = {}
        if (str(resource), owner.namespace) not in self._unreadable:
            try:
                document = await self._requests.read_owner(resource, owner)
            except ApiError as error:
                if is_missing(error):
                    return None
                if error.status != 403:
                    raise
                self._unreadable.add((str(resource), owner.namespace))
                self._missing.note("safer", "get", str(resource))
            else:
                if document["metadata"].get("deletionTimestamp"):
                    return None
                spec = document["spec"] if isinstance(document.get("spec"), dict) else {}
        listed = await self._requests.list_pods_in(owner.namespace, _selector(owner, spec))
        pods = [
            pod
            for pod in map(Pod.parse, listed)
            if pod.owner and pod.owner.is_akin(owner) and not (pod.terminating or pod.finished)
        ]
        replicas = spec["replicas"] if type(spec.get("replicas")) is int else None
        replaces = replicas is not None or "scale" in resource.subresources
        return Workload(owner, pods, replicas, replaces)


def _is_built_in(owner: Owner) -> bool:
    return (owner.api_version, owner.kind) in _BUILT_IN


def _selector(owner: Owner, spec: Document) -> str | None:
    if not (_is_built_in(owner) and (selector := spec.get("selector"))):
        return None
    if owner.kind == "ReplicationController":
        selector = {"matchLabels": selector}
    return str(label_selector_from_spec(selector))

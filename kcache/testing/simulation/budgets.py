"""Keeps the status of PodDisruptionBudgets current."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from kcache.objects.documents import dig
from kcache.testing.apiserver.messages import Document, clone
from kcache.testing.apiserver.pods import coverage, set_condition
from kcache.testing.apiserver.resources import BUDGETS, PODS, Resource
from kcache.testing.apiserver.scale import scale_of
from kcache.testing.apiserver.store import Change
from kcache.testing.apiserver.tables import condition
from kcache.testing.simulation.cluster import Cluster, Ref, controller_of, is_deleting


class DisruptionController:
    """Counts each budget's healthy pods, and how many may be evicted."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._expired: defaultdict[str, set[str]] = defaultdict(set)
        """By budget, the names in its `disruptedPods` that need no longer be there."""

    def affected(self, change: Change) -> Iterator[Ref]:
        if change.resource is BUDGETS:
            yield Ref.to(BUDGETS, change.record)
        elif change.resource is PODS:
            sides = [each.labels for each in (change.record, change.previous) if each]
            for budget in self._cluster.store.records(BUDGETS, change.record.namespace):
                document = budget.read(BUDGETS)
                # Record it now: by the next count, a new pod may have the same name.
                disrupted = dig(document, "status", "disruptedPods") or ()
                if change.record.deleting and change.record.name in disrupted:
                    self._expired[budget.uid].add(change.record.name)
                if any(map(coverage(document), sides)):
                    yield Ref.to(BUDGETS, budget)
        elif "scale" in change.resource.subresources and _changes_spec(change):
            yield from self._cluster.refs(BUDGETS, change.record.namespace)

    def reconcile(self, resource: Resource, budget: Document) -> None:
        cluster, before, covers = self._cluster, clone(budget), coverage(budget)
        records = cluster.store.records(PODS, budget["metadata"]["namespace"])
        self._count(budget, [each.read(PODS) for each in records if covers(each.labels)])
        if budget != before and cluster.has_elapsed("budget", budget["metadata"]["uid"]):
            self._expired.pop(budget["metadata"]["uid"], None)
            cluster.save(BUDGETS, budget)

    def _count(self, budget: Document, pods: list[Document]) -> None:
        spec, status = budget.get("spec", {}), budget.setdefault("status", {})
        minimum, maximum = spec.get("minAvailable"), spec.get("maxUnavailable")
        generation = budget["metadata"].get("generation", 1)
        expected = len(pods) if isinstance(minimum, int) else self._replicas(pods)
        if expected is None:
            status["disruptionsAllowed"] = 0
            message = "found no controllers for a pod"
            set_condition(
                budget, "DisruptionAllowed", "False", reason="SyncFailed", message=message
            )
            return
        if maximum is not None:
            desired = max(0, expected - _amount(maximum, expected))
        elif minimum is not None:
            desired = _amount(minimum, expected)
        else:
            expected = desired = 0
        living = {pod["metadata"]["name"]: pod for pod in pods if not is_deleting(pod)}
        uid, disrupted = budget["metadata"]["uid"], {}
        for name, since in status.pop("disruptedPods", {}).items():
            if name in living and name not in self._expired[uid]:
                if self._cluster.has_elapsed("disruption", uid, name, since):
                    self._expired[uid].add(name)
                else:
                    disrupted[name] = since
        healthy = sum(
            condition(living[name], "Ready") == "True" for name in living.keys() - disrupted
        )
        allowed = max(0, healthy - desired) if expected else 0
        status |= {"expectedPods": expected, "desiredHealthy": desired, "currentHealthy": healthy}
        status |= {"disruptionsAllowed": allowed, "observedGeneration": generation}
        status |= {"disruptedPods": disrupted} if disrupted else {}
        reason = "SufficientPods" if allowed else "InsufficientPods"
        set_condition(budget, "DisruptionAllowed", str(allowed > 0), reason=reason, message="")

    def _replicas(self, pods: list[Document]) -> int | None:
        """How many pods their controllers want; None if one is missing or has no scale."""
        wanted = {}
        for uid in {owner.get("uid") for pod in pods if (owner := controller_of(pod))}:
            found = self._scalable(uid)
            if found is None:
                return None
            parent = self._scalable(dig(controller_of(found[1]), "uid"))
            resource, owner = parent if parent and parent[0].kind == "Deployment" else found
            wanted[owner["metadata"]["uid"]] = scale_of(resource, owner)["spec"].get("replicas", 0)
        return sum(wanted.values())

    def _scalable(self, uid: str | None) -> tuple[Resource, Document] | None:
        for ref in self._cluster.find("uid", uid):
            resource, document = self._cluster.resource(ref), self._cluster.get(ref)
            if resource and document and "scale" in resource.subresources:
                return resource, document
        return None


def _changes_spec(change: Change) -> bool:
    if change.type != "MODIFIED" or change.previous is None:
        return True
    old, new = (each.read(change.resource) for each in (change.previous, change.record))
    return old.get("spec") != new.get("spec")


def _amount(value: int | str, total: int) -> int:
    """A count, or a percentage rounded up."""
    return value if isinstance(value, int) else -(-int(value.removesuffix("%")) * total // 100)

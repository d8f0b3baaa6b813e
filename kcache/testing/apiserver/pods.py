"""The `eviction` and `binding` subresources."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from kcache.objects.documents import dig
from kcache.objects.labels import label_selector_from_spec
from kcache.testing.apiserver.admission import check_namespace
from kcache.testing.apiserver.deletion import (
    Preconditions,
    check_preconditions,
    delete,
    read_delete_options,
)
from kcache.testing.apiserver.messages import Document, timestamp
from kcache.testing.apiserver.resources import BUDGETS, PODS
from kcache.testing.apiserver.status import StatusError, conflict, forbidden, quote, success
from kcache.testing.apiserver.tables import condition
from kcache.testing.apiserver.write_decoding import Write
from kcache.testing.apiserver.writes import Writer

_MAX_DISRUPTED_PODS = 2000
_TWO_BUDGETS = (
    "This pod has more than one PodDisruptionBudget, which the eviction subresource does not"
    " support."
)


def coverage(budget: Document) -> Callable[[Mapping[str, str] | None], bool]:
    """Tests a pod's labels. With no selector a budget covers none; with an empty one, all."""
    selector = dig(budget, "spec", "selector")
    return (lambda _: False) if selector is None else label_selector_from_spec(selector).matches


def set_condition(document: Document, kind: str, status: str, **details: str) -> None:
    conditions = document.setdefault("status", {}).get("conditions") or []
    document["status"]["conditions"] = conditions
    entry = next((each for each in conditions if each.get("type") == kind), None)
    if entry is None:
        conditions.append(entry := {"type": kind})
    if entry.get("status") != status:
        entry |= {"status": status, "lastTransitionTime": timestamp()}
    entry |= details


def evict(writer: Writer, write: Write, body: Document) -> Document:
    _check_target(writer, write, body, "Eviction")
    options = read_delete_options(body.get("deleteOptions"))
    dry_run = write.dry_run or bool(options.dry_run)
    pod = writer.existing(write)
    exempt = dig(pod, "status", "phase") in ("Pending", "Succeeded", "Failed")
    if not exempt and "deletionTimestamp" not in pod["metadata"]:
        budgets = writer.store.documents(BUDGETS, write.namespace)
        covering = [each for each in budgets if coverage(each)(pod["metadata"].get("labels"))]
        if len(covering) > 1:
            raise StatusError(500, _TWO_BUDGETS, reason="")
        if covering and not _is_evictable_unready(pod, covering[0], writer.settings.minor):
            _decrement_budget(covering[0], pod["metadata"]["name"])
            if not dry_run:
                writer.store.put(BUDGETS, covering[0])
    check_preconditions(PODS, pod, options.preconditions or Preconditions())
    options.preconditions = None  # Checked above; adding the condition changes the version.
    if not dry_run and writer.settings.minor >= 26 and condition(pod, "DisruptionTarget") != "True":
        reason, message = "EvictionByEvictionAPI", "Eviction API: evicting"
        set_condition(pod, "DisruptionTarget", "True", reason=reason, message=message)
        writer.store.put(PODS, pod)
    delete(writer, write, options)
    return success(201)


def bind(writer: Writer, write: Write, body: Document) -> Document:
    _check_target(writer, write, body, "Binding")
    node = dig(body, "target", "name")
    if not node:
        raise StatusError(500, "target.name: Required value", reason="")
    pod = writer.existing(write)
    name = pod["metadata"]["name"]
    check_preconditions(PODS, pod, Preconditions(uid=dig(body, "metadata", "uid") or None))
    if "deletionTimestamp" in pod["metadata"]:
        problem = f"pod {name} is being deleted, cannot be assigned to a host"
        raise conflict("", "pods/binding", name, problem)
    if assigned := dig(pod, "spec", "nodeName"):
        problem = f"pod {name} is already assigned to node {quote(assigned)}"
        raise conflict("", "pods/binding", name, problem)
    pod.setdefault("spec", {})["nodeName"] = node
    set_condition(pod, "PodScheduled", "True")
    if not write.dry_run:
        writer.store.put(PODS, pod)
    return success(201)


def _check_target(writer: Writer, write: Write, body: Document, kind: str) -> None:
    check_namespace(writer.store, PODS, write.namespace or "", write.name)
    if dig(body, "metadata", "name") != write.name:
        raise StatusError(400, f"name in URL does not match name in {kind} object")


def _is_evictable_unready(pod: Document, budget: Document, minor: int) -> bool:
    if condition(pod, "Ready") == "True":
        return False
    if minor >= 27 and dig(budget, "spec", "unhealthyPodEvictionPolicy") == "AlwaysAllow":
        return True
    status = budget.get("status", {})
    return bool(status.get("currentHealthy", 0) >= status.get("desiredHealthy", 0) > 0)


def _decrement_budget(budget: Document, pod_name: str) -> None:
    name, status = budget["metadata"]["name"], budget.setdefault("status", {})
    if status.get("observedGeneration", 0) < budget["metadata"].get("generation", 1):
        raise _blocked(f"{name} is still being processed by the server.", retryAfterSeconds=10)
    allowed = status.get("disruptionsAllowed", 0)
    if allowed < 0:
        raise forbidden(
            "policy", "poddisruptionbudget", name, "pdb disruptions allowed is negative"
        )
    if len(status.get("disruptedPods", ())) > _MAX_DISRUPTED_PODS:
        problem = "DisruptedPods map too big - too many evictions not confirmed by PDB controller"
        raise forbidden("policy", "poddisruptionbudget", name, problem)
    if allowed == 0:
        needs, has = status.get("desiredHealthy", 0), status.get("currentHealthy", 0)
        raise _blocked(f"{name} needs {needs} healthy pods and has {has} currently")
    status["disruptionsAllowed"] = allowed - 1
    status.setdefault("disruptedPods", {})[pod_name] = timestamp()
    if allowed == 1:
        set_condition(budget, "DisruptionAllowed", "False", reason="InsufficientPods", message="")


def _blocked(why: str, **details: int) -> StatusError:
    cause = {"reason": "DisruptionBudget", "message": f"The disruption budget {why}"}
    message = "Cannot evict pod as it would violate the pod's disruption budget."
    return StatusError(429, message, details={"causes": [cause], **details})

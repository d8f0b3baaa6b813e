"""The validation of pods, and of the workloads that hold a template for them."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from kcache.errors import SelectorError
from kcache.objects.documents import dig
from kcache.objects.labels import label_selector_from_spec
from kcache.testing.apiserver.decoding import amount_of
from kcache.testing.apiserver.messages import Document, clone, without
from kcache.testing.apiserver.status import (
    Cause,
    Causes,
    bad_value,
    duplicate,
    not_allowed,
    quote,
    required,
    unsupported,
)
from kcache.testing.apiserver.validation import check_labels, check_name

_JOB_POLICIES = ("OnFailure", "Never")
_ONLY_WHILE_RUNNING = {"livenessProbe", "readinessProbe", "startupProbe", "lifecycle"}
_MUTABLE_IN_POD = ("activeDeadlineSeconds", "tolerations", "schedulingGates")
_MUTABLE_IN_STATEFUL_SET = (
    *("replicas", "ordinals", "template", "updateStrategy", "revisionHistoryLimit"),
    *("persistentVolumeClaimRetentionPolicy", "minReadySeconds"),
)


def _pod_spec(
    spec: Document, path: str, policies: tuple[str, ...], claims: Sequence[str] = ()
) -> Causes:
    if not spec.get("containers"):
        yield required(f"{path}.containers")
    volumes = [*claims, *(volume.get("name") for volume in spec.get("volumes", ()))]
    names = []
    for group in ("containers", "initContainers"):
        for index, container in enumerate(spec.get(group, ())):
            here = f"{path}.{group}[{index}]"
            if "name" in container:
                yield from check_name(f"{here}.name", container["name"], "label")
                if container["name"] in names:
                    yield duplicate(f"{here}.name", container["name"])
                names.append(container["name"])
            if not container.get("image"):
                yield required(f"{here}.image")
            for n, mount in enumerate(container.get("volumeMounts", ())):
                if mount.get("name") not in volumes:
                    message = f"Not found: {quote(mount.get('name'))}"
                    yield Cause(f"{here}.volumeMounts[{n}].name", message, "FieldValueNotFound")
            yield from _resources(f"{here}.resources", container.get("resources", {}))
            if group == "initContainers" and container.get("restartPolicy") != "Always":
                for key in sorted(container.keys() & _ONLY_WHILE_RUNNING):
                    detail = "may not be set for init containers without restartPolicy=Always"
                    yield not_allowed(f"{here}.{key}", detail)
    if spec.get("restartPolicy", "Always") not in policies:
        yield unsupported(f"{path}.restartPolicy", spec.get("restartPolicy"), policies)


def _resources(path: str, resources: Document) -> Causes:
    limits = resources.get("limits", {})
    for name, wanted in resources.get("requests", {}).items():
        if name in limits and amount_of(wanted) > amount_of(limits[name]):
            detail = f"must be less than or equal to {name} limit of {limits[name]}"
            yield bad_value(f"{path}.requests", wanted, detail)


def check_pod(new: Document, old: Document | None) -> Causes:
    yield from _pod_spec(new["spec"], "spec", ("Always", *_JOB_POLICIES))
    if old is None:
        return
    if _fixed_part(new["spec"]) != _fixed_part(old["spec"]):
        detail = (
            "pod updates may not change fields other than `spec.containers[*].image`,"
            "`spec.initContainers[*].image`,`spec.activeDeadlineSeconds`,`spec.tolerations`"
            " (only additions to existing tolerations),`spec.terminationGracePeriodSeconds`"
        )
        yield not_allowed("spec", detail)
    tolerated = _tolerated(new)
    if any(each not in tolerated for each in _tolerated(old)):
        detail = "existing toleration can not be modified except its tolerationSeconds"
        yield not_allowed("spec.tolerations", detail)


def _tolerated(pod: Document) -> list[Document]:
    return [without(each, ("tolerationSeconds",)) for each in pod["spec"].get("tolerations", ())]


def _fixed_part(pod_spec: Document) -> Document:
    fixed = without(clone(pod_spec), _MUTABLE_IN_POD)
    for container in (*fixed.get("containers", ()), *fixed.get("initContainers", ())):
        container.pop("image", None)
    return fixed


def with_part_of(old: Document, new: Document, subresource: str) -> Document:
    """A pod with only those changes that `ephemeralcontainers` or `resize` may make."""
    result: Document = clone(old)
    if subresource == "ephemeralcontainers":
        result["spec"]["ephemeralContainers"] = new["spec"].get("ephemeralContainers", [])
        return result
    for group in ("containers", "initContainers"):
        wanted = {each.get("name"): each for each in new["spec"].get(group, ())}
        for container in result["spec"].get(group, ()):
            container["resources"] = wanted.get(container["name"], container)["resources"]
    return result


def _template(spec: Document, path: str, policies: tuple[str, ...]) -> Causes:
    """The pod template in a workload's spec."""
    template = spec.get("template", {})
    yield from check_labels(f"{path}.labels", dig(template, "metadata", "labels") or {})
    claims = [dig(each, "metadata", "name") for each in spec.get("volumeClaimTemplates", ())]
    yield from _pod_spec(template.get("spec", {}), f"{path}.spec", policies, claims)


def check_workload(new: Document, old: Document | None) -> Causes:
    spec = new.get("spec", {})
    yield from _template(spec, "spec.template", ("Always",))
    labels, wanted = dig(spec, "template", "metadata", "labels") or {}, spec.get("selector")
    if new["kind"] == "ReplicationController":
        wanted = wanted and {"matchLabels": wanted}
    with contextlib.suppress(SelectorError, KeyError):  # The selector's constraint reports these.
        if wanted is None:
            yield required("spec.selector")
        elif not (selector := label_selector_from_spec(wanted)):
            yield bad_value("spec.selector", wanted, "empty selector is invalid")
        elif not selector.matches(labels):
            detail = "`selector` does not match template `labels`"
            yield bad_value("spec.template.metadata.labels", labels, detail)
    for index, claim in enumerate(spec.get("volumeClaimTemplates", ())):
        if not dig(claim, "spec", "resources", "requests", "storage"):
            yield required(f"spec.volumeClaimTemplates[{index}].spec.resources[storage]")
    if old is not None and new["kind"] == "StatefulSet":
        mutable = _MUTABLE_IN_STATEFUL_SET
        if without(spec, mutable) != without(old["spec"], mutable):
            fields = ", ".join(f"'{key}'" for key in mutable)
            detail = f"updates to statefulset spec for fields other than {fields} are forbidden"
            yield not_allowed("spec", detail)


def check_job(new: Document, _: Document | None) -> Causes:
    spec = new["spec"]
    yield from _template(spec, "spec.template", _JOB_POLICIES)
    # A Job that is copied from a cluster brings the selector that was made for its old UID.
    chosen = (dig(spec, "selector", "matchLabels") or {}).values()
    generated = {new["metadata"].get(key) for key in ("uid", "name")}
    if not spec["manualSelector"] and not generated.issuperset(chosen):
        yield bad_value("spec.selector", spec["selector"], "`selector` not auto-generated")


def check_cron_job(new: Document, _: Document | None) -> Causes:
    spec = dig(new, "spec", "jobTemplate", "spec") or {}
    yield from _template(spec, "spec.jobTemplate.spec.template", _JOB_POLICIES)
    if len(name := new["metadata"].get("name", "")) > 52:
        yield bad_value("metadata.name", name, "must be no more than 52 characters")


def check_pod_template(new: Document, _: Document | None) -> Causes:
    yield from _template(new, "template", ("Always", *_JOB_POLICIES))

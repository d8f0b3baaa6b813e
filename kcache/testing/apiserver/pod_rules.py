"""The validation of pods, and of the workloads that hold a template for them."""

from __future__ import annotations

from collections.abc import Iterator

from kcache.errors import SelectorError
from kcache.objects.documents import dig
from kcache.objects.labels import label_selector_from_spec
from kcache.testing.apiserver.decoding import amount_of
from kcache.testing.apiserver.messages import Document, clone, without
from kcache.testing.apiserver.status import (
    Cause,
    bad_value,
    duplicate,
    not_allowed,
    quote,
    required,
    unsupported,
)
from kcache.testing.apiserver.validation import check_labels, check_name

Causes = Iterator[Cause]

_MUTABLE_IN_POD = ("activeDeadlineSeconds", "tolerations", "schedulingGates")
_MUTABLE_IN_STATEFUL_SET = (
    *("replicas", "ordinals", "template", "updateStrategy", "revisionHistoryLimit"),
    *("persistentVolumeClaimRetentionPolicy", "minReadySeconds"),
)


def _pod_spec(spec: Document, path: str, policies: tuple[str, ...]) -> Causes:
    if not spec.get("containers"):
        yield required(f"{path}.containers")
    volumes = [volume.get("name") for volume in spec.get("volumes", ())]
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
            for n, port in enumerate(container.get("ports", ())):
                yield from check_port(f"{here}.ports[{n}].containerPort", port["containerPort"])
            yield from _resources(f"{here}.resources", container.get("resources", {}))
    if spec.get("restartPolicy", "Always") not in policies:
        yield unsupported(f"{path}.restartPolicy", spec.get("restartPolicy"), policies)


def _resources(path: str, resources: Document) -> Causes:
    limits = resources.get("limits", {})
    for name, wanted in resources.get("requests", {}).items():
        if name in limits and amount_of(wanted) > amount_of(limits[name]):
            detail = f"must be less than or equal to {name} limit of {limits[name]}"
            yield bad_value(f"{path}.requests", wanted, detail)


def check_port(path: str, number: int) -> Causes:
    if not 0 < number < 65536:
        yield bad_value(path, number, "must be between 1 and 65535, inclusive")


def check_pod(new: Document, old: Document | None) -> Causes:
    yield from _pod_spec(new["spec"], "spec", ("Always", "OnFailure", "Never"))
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


def check_workload(new: Document, old: Document | None) -> Causes:
    spec = new.get("spec", {})
    if spec.get("replicas", 0) < 0:
        yield bad_value("spec.replicas", spec["replicas"], "must be greater than or equal to 0")
    labels = dig(spec, "template", "metadata", "labels") or {}
    yield from check_labels("spec.template.labels", labels)
    if "selector" not in spec:
        yield required("spec.selector")
    elif causes := list(check_selector(spec["selector"])):
        yield from causes
    elif not (selector := label_selector_from_spec(spec["selector"])):
        yield bad_value("spec.selector", spec["selector"], "empty selector is invalid")
    elif not selector.matches(labels):
        detail = "`selector` does not match template `labels`"
        yield bad_value("spec.template.metadata.labels", labels, detail)
    yield from _pod_spec(dig(spec, "template", "spec") or {}, "spec.template.spec", ("Always",))
    if dig(spec, "strategy", "type") == "Recreate" and "rollingUpdate" in spec["strategy"]:
        detail = "may not be specified when strategy `type` is 'Recreate'"
        yield not_allowed("spec.strategy.rollingUpdate", detail)
    if old is not None and new["kind"] == "StatefulSet":
        mutable = _MUTABLE_IN_STATEFUL_SET
        if without(spec, mutable) != without(old["spec"], mutable):
            fields = ", ".join(f"'{key}'" for key in mutable)
            detail = f"updates to statefulset spec for fields other than {fields} are forbidden"
            yield not_allowed("spec", detail)


def check_selector(selector: Document) -> Causes:
    try:
        label_selector_from_spec(selector)
    except (SelectorError, KeyError):
        yield bad_value("spec.selector", selector, "invalid label selector")


def check_job(new: Document, _: Document | None) -> Causes:
    spec = dig(new, "spec", "template", "spec") or {}
    yield from _pod_spec(spec, "spec.template.spec", ("OnFailure", "Never"))

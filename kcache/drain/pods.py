"""Pods as a drain sees them, and which of them it may remove."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from kcache.drain.options import Options
from kcache.drain.reports import Reason
from kcache.drain.rules import Action, DrainRule, Rules, find_rule
from kcache.drain.wakeup import Wakeup, parse_date
from kcache.util.log import get_logger

_MIRROR = "kubernetes.io/config.mirror"
_DEFAULT_GRACE = 30
# The two built-in priority classes, which outrank any that a user can create.
_CRITICAL = {"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}

_log = get_logger(__name__)


@dataclass(frozen=True, slots=True)
class Owner:
    """The controller of a pod."""

    namespace: str
    api_version: str
    kind: str
    name: str
    family: str
    """Its name less the hash of its pod template, which for a ReplicaSet is its Deployment's."""

    @classmethod
    def parse(cls, reference: Mapping[str, str], metadata: Mapping[str, Any]) -> Self:
        name, revision = reference["name"], (metadata.get("labels") or {}).get("pod-template-hash")
        family = name.removesuffix(f"-{revision}") if revision else name
        return cls(metadata["namespace"], reference["apiVersion"], reference["kind"], name, family)

    def is_akin(self, other: Owner) -> bool:
        """Whether they are one controller, or revisions of one Deployment."""
        return (self.kind, self.family) == (other.kind, other.family)

    def __str__(self) -> str:
        return f"the {self.kind} {self.namespace}/{self.name}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Pod:
    """The fields of a pod that a drain depends on."""

    uid: str
    namespace: str
    name: str
    node: str | None
    labels: Mapping[str, str]
    phase: str
    ready: bool
    priority: int
    grace: int
    deletion_date: float | None
    """When its grace period ends, once it is terminating."""
    finalizers: tuple[str, ...]
    owner: Owner | None
    controller_uid: str | None
    runs_to_completion: bool
    is_mirror: bool
    has_empty_dir: bool
    claims: Mapping[str, bool]
    """Its PersistentVolumeClaims, and whether each outlives it."""
    action: Action
    order: int
    rule_error: str | None
    """Why the rules could not say what to do with it."""

    @classmethod
    def parse(cls, document: dict[str, Any], rules: Rules = ()) -> Self:
        metadata, spec = document["metadata"], document.get("spec") or {}
        status, volumes = document.get("status") or {}, spec.get("volumes") or ()
        owners = metadata.get("ownerReferences") or ()
        controller: Mapping[str, str] = next((o for o in owners if o.get("controller")), {})
        claims = {}
        for volume in volumes:
            if source := volume.get("persistentVolumeClaim"):
                claims[source["claimName"]] = True
            elif volume.get("ephemeral") is not None:
                claims[f"{metadata['name']}-{volume['name']}"] = False
        own_grace = spec.get("terminationGracePeriodSeconds", _DEFAULT_GRACE)
        rule, rule_error = _apply(rules, document)
        default_order = _CRITICAL.get(spec.get("priorityClassName") or "", 0)
        return cls(
            uid=metadata["uid"],
            namespace=metadata["namespace"],
            name=metadata["name"],
            node=spec.get("nodeName"),
            labels=metadata.get("labels") or {},
            phase=status.get("phase") or "",
            ready=any(
                (condition.get("type"), condition.get("status")) == ("Ready", "True")
                for condition in status.get("conditions") or ()
            ),
            priority=spec.get("priority") or 0,
            grace=metadata.get("deletionGracePeriodSeconds", own_grace) or 0,
            deletion_date=parse_date(metadata.get("deletionTimestamp")),
            finalizers=tuple(metadata.get("finalizers") or ()),
            owner=Owner.parse(controller, metadata) if controller else None,
            controller_uid=controller.get("uid"),
            runs_to_completion=spec.get("restartPolicy") in ("Never", "OnFailure"),
            is_mirror=_MIRROR in (metadata.get("annotations") or ()),
            has_empty_dir=any(volume.get("emptyDir") is not None for volume in volumes),
            claims=claims,
            action=rule.action,
            order=default_order if rule.order is None else rule.order,
            rule_error=rule_error,
        )

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def terminating(self) -> bool:
        return self.deletion_date is not None

    @property
    def is_daemon(self) -> bool:
        """Other groups have DaemonSets too. As by kubectl, their pods are evicted."""
        owner = self.owner
        is_owned = owner is not None and (owner.api_version, owner.kind) == ("apps/v1", "DaemonSet")
        return is_owned and not self.finished

    @property
    def is_replaceable(self) -> bool:
        """Whether a pod that serves in its place may be expected on another node."""
        if self.owner is None or self.runs_to_completion or self.action != "evict":
            return False
        if self.owner.api_version == "v1":
            return self.owner.kind == "ReplicationController"
        return self.owner.kind not in ("DaemonSet", "Job")


def _apply(rules: Rules, document: dict[str, Any]) -> tuple[DrainRule, str | None]:
    try:
        return find_rule(rules, document), None
    except Exception as error:
        _log.exception("a drain rule failed", pod=document["metadata"]["name"])
        return DrainRule(), f"a rule raised {type(error).__name__}: {error}"


def why_skipped(pod: Pod, options: Options, wakeup: Wakeup) -> Reason | None:
    """Why the node counts as drained with this pod still on it."""
    if not options.pod_selector.matches(pod.labels):
        return Reason("not_selected", f"it does not match {options.pod_selector}")
    if pod.is_mirror:
        return Reason("mirror", "it mirrors a static pod")
    if pod.is_daemon and options.skip_daemon_sets:
        return Reason("daemon_set", "it belongs to a DaemonSet")
    if pod.action == "skip":
        return Reason("rule", "a rule says to leave it")
    if pod.finished and (options.skip_finished or pod.action == "wait"):
        return Reason("finished", "it has finished")
    limit, date = options.skip_terminating_after, pod.deletion_date
    if limit is not None and date is not None and wakeup.reached_date(date + limit):
        return Reason("terminating", f"its grace period ended over {limit:g} s ago")
    return None


def why_refused(pod: Pod, options: Options) -> Reason | None:
    """Why removing this pod needs a permission that the caller has not given."""
    if pod.rule_error:
        return Reason("rule_failed", pod.rule_error)
    if pod.finished or pod.terminating or pod.action == "wait":  # The drain stops nothing.
        return None
    if pod.is_daemon:
        return Reason(
            "daemon_set",
            "it belongs to a DaemonSet, which would put it back (see skip_daemon_sets)",
        )
    loses_data = pod.has_empty_dir and not options.allow_empty_dir
    if pod.controller_uid is None and not options.allow_unmanaged:
        also = ", and its emptyDir data would be lost (see allow_empty_dir)" if loses_data else ""
        return Reason("unmanaged", f"no controller would replace it (see allow_unmanaged){also}")
    if loses_data:
        return Reason("empty_dir", "its emptyDir data would be lost (see allow_empty_dir)")
    return None

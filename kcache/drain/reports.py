"""What a drain tells its caller. Pods are named `namespace/name` throughout."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from kcache import ApiError, Error

ReasonCode = Literal[
    # Skipped.
    "not_selected",
    "mirror",
    "daemon_set",
    "finished",
    "terminating",
    "rule",
    # Refused, as DaemonSet pods can be too.
    "empty_dir",
    "unmanaged",
    "keeps_returning",
    "rule_failed",
    # Waiting, as terminating pods are too.
    "budget",
    "budget_never_allows",
    "budget_broken",
    "several_budgets",
    "namespace_terminating",
    "request_failed",
    "queued",
    "volume_detaching",
    "not_finished",
    "replacement_not_ready",
]
EventType = Literal[
    "cordoned",
    "found",
    "skipped",
    "blocked",
    "evicted",
    "deleted",
    "gone",
    "detached",
    "reattached",
    "stuck",
    "attachment_deleted",
    "warning",
    "emptied",
    "drained",
    "failed",
]
ErrorCode = Literal[
    "timeout",
    "pods_refused",
    "volumes_attached",
    "node_not_found",
    "uncordoned",
    "forbidden",
    "request_failed",
    "evictions_refused",
    "workload_short",
    "not_started",
]

# A node holds hundreds of pods, and an error's text ends up in logs and Events.
_PODS_IN_MESSAGE = 10


@dataclass(frozen=True, slots=True)
class Reason:
    """Why a pod is left alone, or has not left yet.

    `message` is for people. Later versions may add to these codes:

    - Skipped: `not_selected`, `mirror`, `daemon_set`, `finished`, `terminating`, `rule`.
    - Refused: `empty_dir`, `unmanaged`, `daemon_set`, `keeps_returning`, `rule_failed`.
    - Waiting: `budget`, `budget_never_allows`, `budget_broken`, `several_budgets`,
      `namespace_terminating`, `request_failed`, `queued`, `not_finished`, `terminating`,
      `volume_detaching`, `replacement_not_ready`.
    """

    code: ReasonCode
    message: str
    budgets: tuple[str, ...] = ()
    """The PodDisruptionBudgets at fault, as `namespace/name`."""

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True, slots=True, kw_only=True)
class DrainEvent:
    """One step of a drain. `str()` gives a line for a log.

    Handlers get them in order. A slow one delays no eviction, its exceptions are logged, and
    `drain` waits up to 30 s for it before returning. The types are:

    - `cordoned`: The node is unschedulable, whether or not it already was.
    - `found`, `skipped`: A pod has to leave, or may stay.
    - `blocked`: A pod has to wait. It is sent again only when the reason's code or budgets change.
    - `evicted`, `deleted`, `gone`: The server has accepted the request; the pod has left.
    - `detached`, `reattached`: Its volumes have.
    - `stuck`, `attachment_deleted`: `delete_when_stuck` has begun; it has deleted an attachment.
    - `emptied`: The node is empty, and the wait for whole workloads begins.
    - `warning`: It is also kept in the result.
    - `drained`, `failed`: The last event, unless the drain is cancelled or its turn never comes.
    """

    node: str
    type: EventType
    message: str
    pod: str | None = None
    reason: Reason | None = None
    """Set on `skipped` and `blocked`."""
    remaining: int = 0
    """How many pods have yet to leave the node."""

    def __str__(self) -> str:
        return f"{self.node}: {f'{self.pod}: ' if self.pod else ''}{self.message}"


@dataclass(frozen=True, slots=True, kw_only=True)
class DrainResult:
    """What a drain did, and which pods it left on the node."""

    node: str
    evicted: tuple[str, ...] = ()
    """Pods that this drain evicted and that are gone, in the order in which they went."""
    deleted: tuple[str, ...] = ()
    """The same for pods that `disable_eviction` or `delete_when_stuck` deleted."""
    skipped: Mapping[str, Reason] = field(default_factory=dict)
    """Pods that are meant to stay."""
    blocked: Mapping[str, Reason] = field(default_factory=dict)
    """Pods that should have left and have not. Empty after a success, dry runs excepted."""
    deleted_attachments: tuple[str, ...] = ()
    """The VolumeAttachments that `delete_when_stuck` deleted."""
    warnings: tuple[str, ...] = ()
    dry_run: bool = False
    """If so, nothing was done: `evicted` could go now, and `blocked` would have to wait."""
    seconds: float = 0.0


class DrainError(Error):
    """The node is not drained. `code` says why, and `result` how far the drain came.

    One that carries the server's refusal is an `ApiException` too. The codes are:

    - `timeout`: Pods or volumes were left at the timeout, or the server had not answered.
    - `pods_refused`: A pod needs an `allow_` option or keeps coming back, or a rule raised.
    - `evictions_refused`: The server refused an eviction in a dry run.
    - `volumes_attached`: The pods are gone, but a volume did not detach in time.
    - `workload_short`: A workload was not whole in time, before the cordon or after the drain.
    - `node_not_found`: There is no such node, or it was deleted with pods still bound to it.
    - `uncordoned`: Someone uncordoned the node during the drain.
    - `forbidden`: The client has lacked a right for six seconds. The message names it.
    - `request_failed`: The first sync or the cordon failed. An outage is outwaited for two minutes.
    - `not_started`: `drain_many` left the node alone, since too many others had failed.
    """

    def __init__(self, problem: str, *, code: ErrorCode, result: DrainResult) -> None:
        lines = [f"cannot drain {result.node}: {problem}"]
        lines += [f"  {pod}: {why}" for pod, why in result.blocked.items()][:_PODS_IN_MESSAGE]
        if (more := len(result.blocked) - _PODS_IN_MESSAGE) > 0:
            lines.append(f"  and {more} more")
        Exception.__init__(self, "\n".join(lines))
        self.code = code
        self.result = result


class RefusedDrainError(DrainError, ApiError):
    """A DrainError that carries the server's refusal, and so is an `ApiException` too."""

    def __init__(self, refusal: ApiError, *, code: ErrorCode, result: DrainResult) -> None:
        super().__init__(str(refusal), code=code, result=result)
        self.status, self.reason = refusal.status, refusal.reason
        self.body, self.headers = refusal.body, refusal.headers


class Failure(Exception):
    """Raised inside a drain to end it. `Drainer` adds the result, and raises a DrainError."""

    def __init__(self, code: ErrorCode, problem: str) -> None:
        super().__init__(problem)
        self.code = code


def count_pods(count: int) -> str:
    return "1 pod" if count == 1 else f"{count} pods"

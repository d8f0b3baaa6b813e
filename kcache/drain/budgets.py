"""Predicts the server's answer to an eviction, so that those it would refuse are not sent.

A prediction can only delay an eviction: the server still decides each one that is sent. In case
a prediction is wrong, each exhausted budget gets an occasional eviction anyway, its safety retry.
Where an admission webhook may act on evictions, the evictor overrides the prediction too.
"""

from __future__ import annotations

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from kcache import SelectorError
from kcache.drain.failures import Outcome
from kcache.drain.pods import Pod
from kcache.drain.reports import Reason, ReasonCode
from kcache.drain.wakeup import Wakeup
from kcache.objects.labels import LabelSelector, label_selector_from_spec
from kcache.util import clock

# How long an accepted eviction is counted against a budget whose status does not show it yet.
# The status follows within milliseconds, or never if the eviction cost the budget nothing.
_SHOWS_WITHIN = 5.0
# Between a pod's deletion and its replacement, expectedPods can fall to desiredHealthy. A budget
# is reported as never allowing an eviction only once it has looked like that for this long.
_SETTLES_WITHIN = 60.0


@dataclass(frozen=True, slots=True, kw_only=True)
class BudgetState:
    """One version of a PodDisruptionBudget."""

    version: str
    generation: int
    selector: LabelSelector | None
    is_current: bool
    allowed: int
    healthy: int
    desired: int
    expected: int
    disrupted: frozenset[str]
    frees_unready: bool
    forbids_all: bool
    sync_error: str | None
    """Why the disruption controller cannot compute it."""

    @classmethod
    def parse(cls, document: Mapping[str, Any]) -> Self:
        metadata, spec = document["metadata"], document.get("spec") or {}
        status, generation = document.get("status") or {}, metadata.get("generation") or 0
        failures = (c for c in status.get("conditions") or () if c.get("reason") == "SyncFailed")
        return cls(
            version=metadata["resourceVersion"],
            generation=generation,
            selector=_selector(spec.get("selector")),
            is_current=(status.get("observedGeneration") or 0) >= generation,
            allowed=status.get("disruptionsAllowed") or 0,
            healthy=status.get("currentHealthy") or 0,
            desired=status.get("desiredHealthy") or 0,
            expected=status.get("expectedPods") or 0,
            disrupted=frozenset(status.get("disruptedPods") or ()),
            frees_unready=spec.get("unhealthyPodEvictionPolicy") == "AlwaysAllow",
            forbids_all=spec.get("maxUnavailable") in (0, "0%")
            or spec.get("minAvailable") == "100%",
            sync_error=next((each.get("message") for each in failures), None),
        )


class Budget:
    """One PodDisruptionBudget: its cached state, and what drains have learned since."""

    def __init__(self, key: str, state: BudgetState) -> None:
        self.key = key
        self.state = state
        self.refusal: Reason | None = None
        """Why the server refused an eviction that the cached status seemed to allow."""
        self.taken: dict[str, float] = {}
        """Evictions that the cached status does not show yet: by pod name, until when to count."""
        self.tried_at: dict[tuple[str, ...], float] = {}
        """When an eviction was last sent, by the pod's other budgets (usually there are none)."""
        self.retry_after_ends = math.inf
        """When the server's `Retry-After` ends."""
        self._active_at = -math.inf
        # Spreads out the safety retries of budgets that were exhausted at the same moment.
        self._jitter = random.uniform(1, 1.2)

    def update(self, state: BudgetState, now: float) -> None:
        if state.generation != self.state.generation:
            self._active_at = -math.inf
        elif self.state.disrupted or self.state.allowed > 0:
            self._active_at = now
        self.state, self.refusal, self.retry_after_ends = state, None, math.inf
        self.taken = {
            name: lapse
            for name, lapse in self.taken.items()
            if lapse > now and name not in state.disrupted
        }

    def covers(self, pod: Pod) -> bool:
        return self.state.selector is not None and self.state.selector.matches(pod.labels)

    def exempts(self, pod: Pod) -> bool:
        """Whether the server lets this pod go without spending the budget."""
        state = self.state
        return not pod.ready and (state.frees_unready or state.healthy >= state.desired > 0)

    def free_slots(self, wakeup: Wakeup) -> int:
        if self.refusal is not None or not self.state.is_current:
            return 0
        return self.state.allowed - sum(not wakeup.reached(each) for each in self.taken.values())

    def take_retry(self, others: tuple[str, ...], interval: float, wakeup: Wakeup) -> bool:
        """Whether the safety retry is due. If it is, the caller must send it."""
        due = self.tried_at.setdefault(others, clock.now()) + interval * self._jitter
        if not wakeup.reached(due if others else min(due, self.retry_after_ends)):
            return False
        self.tried_at[others] = self.retry_after_ends = math.inf  # Until `Permit.settle`.
        return True

    def why_closed(self, wakeup: Wakeup) -> Reason:
        if self.refusal is not None:
            return self.refusal
        state = self.state
        code: ReasonCode = "budget"
        text = f"needs {state.desired} healthy pods and has {state.healthy}"
        # Checked first, since a failed sync also leaves `observedGeneration` out of date.
        if state.sync_error:
            code, text = "budget_broken", f"cannot be computed: {state.sync_error}"
        elif not state.is_current:
            text = "is still being processed by the disruption controller"
        elif state.allowed > 0 or (state.disrupted and state.healthy > state.desired):
            text = "has given its free slots to other evictions"
        elif self._never_allows(wakeup):
            code, text = "budget_never_allows", "allows no eviction even with all its pods healthy"
        return Reason(code, f"the budget {self.key} {text}", (self.key,))

    def _never_allows(self, wakeup: Wakeup) -> bool:
        state = self.state
        if state.disrupted:
            return False
        needs_all = 0 < state.expected <= state.desired
        return state.forbids_all or (
            needs_all and wakeup.reached(self._active_at + _SETTLES_WITHIN)
        )


@dataclass(slots=True)
class Permit:
    """Permission to send one eviction. Call `settle` afterwards, even if the request fails."""

    pod: Pod
    budgets: Sequence[Budget] = ()
    versions: Sequence[str] = ()
    is_retry: bool = False

    def is_outdated(self, pod: Pod, budgets: Sequence[Budget]) -> bool:
        """Whether the pod or its budgets have changed since this was issued."""
        return pod != self.pod or _versions(budgets) != self.versions

    def settle(self, outcome: Outcome) -> None:
        if not self.budgets:
            return
        now, (budget, *others) = clock.now(), self.budgets
        unchanged, accepted = budget.state.version == self.versions[0], outcome.kind == "accepted"
        if budget.taken.pop(self.pod.name, None) is not None and accepted:
            budget.taken[self.pod.name] = now + _SHOWS_WITHIN
        if outcome.kind == "budget" and unchanged and not self.is_retry:
            budget.refusal = Reason("budget", outcome.message, (budget.key,))
            # The server also refuses when the pod's status changes during the eviction. No change
            # to the budget need follow that, so try again when the server says to.
            budget.retry_after_ends = now + (outcome.retry_after or math.inf)
        if self.is_retry or outcome.kind in ("accepted", "budget"):
            # An accepted safety retry shows that the cache is wrong, so the next is due at once.
            is_wrong = self.is_retry and accepted and unchanged
            budget.tried_at[tuple(each.key for each in others)] = -math.inf if is_wrong else now


@dataclass(slots=True)
class PodBudgets:
    """The budgets that cover one pod, remembered so that selectors are not matched on each pass."""

    budgets: Sequence[Budget] = ()
    matched: tuple[int, Mapping[str, str]] | None = None
    refused: Permit | None = field(default=None, repr=False)
    """The last eviction of this pod that a budget refused."""


class BudgetTracker:
    """Every PodDisruptionBudget of the cluster. All drains of a client share one tracker."""

    def __init__(self) -> None:
        self._by_namespace: dict[str, dict[str, Budget]] = {}
        self._selectors_changed = 0

    def put(self, document: Mapping[str, Any]) -> None:
        metadata = document["metadata"]
        namespace, uid = metadata["namespace"], metadata["uid"]
        budgets = self._by_namespace.setdefault(namespace, {})
        state = BudgetState.parse(document)
        if (budget := budgets.get(uid)) is None:
            budgets[uid] = Budget(f"{namespace}/{metadata['name']}", state)
            self._selectors_changed += 1
        else:
            self._selectors_changed += budget.state.selector != state.selector
            budget.update(state, clock.now())

    def remove(self, document: Mapping[str, Any]) -> None:
        namespace = document["metadata"]["namespace"]
        budgets = self._by_namespace.get(namespace, {})
        budgets.pop(document["metadata"]["uid"], None)
        if not budgets:
            self._by_namespace.pop(namespace, None)
        self._selectors_changed += 1

    def clear(self) -> None:
        self._by_namespace.clear()
        self._selectors_changed += 1

    def covering(self, pod: Pod, pod_budgets: PodBudgets) -> Sequence[Budget]:
        """The budgets that the server would consult."""
        if pod.finished or pod.terminating or pod.phase == "Pending":
            return ()
        if pod_budgets.matched != (self._selectors_changed, pod.labels):
            pod_budgets.matched = (self._selectors_changed, pod.labels)
            candidates = self._by_namespace.get(pod.namespace, {}).values()
            covering = (budget for budget in candidates if budget.covers(pod))
            pod_budgets.budgets = sorted(covering, key=lambda budget: budget.key)
        return pod_budgets.budgets

    def why_blocked(
        self, pod: Pod, pod_budgets: PodBudgets, wakeup: Wakeup, spent: int = 0
    ) -> Reason | None:
        """Why the server would refuse to evict a pod, once `spent` more of its budget is used."""
        budgets = self.covering(pod, pod_budgets)
        if not budgets:
            return None
        if len(budgets) > 1:
            keys = tuple(budget.key for budget in budgets)
            message = f"the server evicts no pod that has several budgets: {', '.join(keys)}"
            return Reason("several_budgets", message, keys)
        (budget,), last = budgets, pod_budgets.refused
        if budget.exempts(pod):
            # The budget's count does not apply to this pod, so only its own refusal blocks it.
            if last is None or last.is_outdated(pod, budgets):
                return None
        elif budget.free_slots(wakeup) > spent:
            return None
        return budget.why_closed(wakeup)

    def request(
        self, pod: Pod, pod_budgets: PodBudgets, wakeup: Wakeup, retry: float
    ) -> Permit | Reason:
        """Reserve one of the budget's disruptions, or its safety retry; or say what blocks."""
        budgets = self.covering(pod, pod_budgets)
        if not budgets:
            return Permit(pod)
        blocked, (budget, *others) = self.why_blocked(pod, pod_budgets, wakeup), budgets
        if blocked is not None:
            if not budget.take_retry(tuple(each.key for each in others), retry, wakeup):
                return blocked
        elif not budget.exempts(pod):
            budget.taken[pod.name] = math.inf
        return Permit(pod, budgets, _versions(budgets), is_retry=blocked is not None)

    def override(self, pod: Pod, pod_budgets: PodBudgets) -> Permit:
        """Permit an eviction that is expected to be refused. It reserves nothing."""
        budgets = self.covering(pod, pod_budgets)
        return Permit(pod, budgets, _versions(budgets), is_retry=True)


def _versions(budgets: Sequence[Budget]) -> tuple[str, ...]:
    return tuple(budget.state.version for budget in budgets)


def _selector(spec: Mapping[str, Any] | None) -> LabelSelector | None:
    """None matches no pod, while an empty selector matches every pod of the namespace."""
    try:
        return None if spec is None else label_selector_from_spec(spec)
    except SelectorError:
        return None

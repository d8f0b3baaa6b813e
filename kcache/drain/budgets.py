"""Foresees the server's answer to an eviction, so that hopeless ones are never sent.

One ledger serves every drain of a client. It only ever holds evictions back: the server still
decides each one that is sent.
"""

from __future__ import annotations

import asyncio
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from kcache import SelectorError
from kcache.drain.alarm import Alarm
from kcache.drain.pods import Pod
from kcache.drain.reports import Reason, ReasonCode
from kcache.drain.server import Answer
from kcache.objects.labels import LabelSelector, label_selector_from_spec

# An accepted eviction shows in its budget within milliseconds, unless it cost the budget nothing.
_SHOWS_WITHIN = 5.0
# Between a pod's end and its replacement, a sound budget expects no more pods than it needs.
_SETTLES_WITHIN = 60.0


@dataclass(frozen=True, slots=True, kw_only=True)
class State:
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
    trouble: str | None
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
            trouble=next((each.get("message") for each in failures), None),
        )


class Budget:
    """One PodDisruptionBudget: its cached state, and what drains have learned since."""

    def __init__(self, key: str, state: State) -> None:
        self.key = key
        self.state = state
        self.refusal: Reason | None = None
        """The server's, if it refused an eviction that this version seemed to allow."""
        self.taken: dict[str, float] = {}
        """By pod name, slots that this version does not show as spent, and when each lapses."""
        self.tried_at: dict[tuple[str, ...], float] = {}
        """The last try for pods that have this budget and these others, usually none."""
        self.asked_back_at = math.inf
        """When the server's `Retry-After` ends."""
        self._active_at = -math.inf
        # Budgets that closed together must not be retried together.
        self._jitter = random.uniform(1, 1.2)

    def update(self, state: State, now: float) -> None:
        if state.generation != self.state.generation:
            self._active_at = -math.inf
        elif self.state.disrupted or self.state.allowed > 0:
            self._active_at = now
        self.state, self.refusal, self.asked_back_at = state, None, math.inf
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

    def free_slots(self, alarm: Alarm) -> int:
        if self.refusal is not None or not self.state.is_current:
            return 0
        return self.state.allowed - sum(not alarm.reached(each) for each in self.taken.values())

    def take_retry(self, others: tuple[str, ...], interval: float, alarm: Alarm) -> bool:
        """Whether the safety retry is due. If so, it is the caller's."""
        due = self.tried_at.setdefault(others, alarm.now) + interval * self._jitter
        if not alarm.reached(due if others else min(due, self.asked_back_at)):
            return False
        self.tried_at[others] = self.asked_back_at = math.inf  # Until it is settled.
        return True

    def why_closed(self, alarm: Alarm) -> Reason:
        if self.refusal is not None:
            return self.refusal
        state = self.state
        code: ReasonCode = "budget"
        text = f"needs {state.desired} healthy pods and has {state.healthy}"
        if state.trouble:  # First, as the controller then leaves `observedGeneration` behind.
            code, text = "budget_broken", f"cannot be computed: {state.trouble}"
        elif not state.is_current:
            text = "is still being processed by the disruption controller"
        elif state.allowed > 0 or (state.disrupted and state.healthy > state.desired):
            text = "has given its free slots to other evictions"
        elif self._never_allows(alarm):
            code, text = "budget_never_allows", "allows no eviction even with all its pods healthy"
        return Reason(code, f"the budget {self.key} {text}", (self.key,))

    def _never_allows(self, alarm: Alarm) -> bool:
        state = self.state
        if state.disrupted:
            return False
        needs_all = 0 < state.expected <= state.desired
        return state.forbids_all or (needs_all and alarm.reached(self._active_at + _SETTLES_WITHIN))


@dataclass(slots=True)
class Permit:
    """Leave to send one eviction. It must be settled, whatever becomes of the request."""

    pod: Pod
    budgets: Sequence[Budget] = ()
    versions: Sequence[str] = ()
    is_retry: bool = False

    def is_outdated(self, pod: Pod, budgets: Sequence[Budget]) -> bool:
        """Whether the pod or its budgets have changed since."""
        return pod != self.pod or _versions(budgets) != self.versions

    def settle(self, answer: Answer) -> None:
        if not self.budgets:
            return
        now, (budget, *others) = asyncio.get_running_loop().time(), self.budgets
        unchanged, accepted = budget.state.version == self.versions[0], answer.kind == "accepted"
        if budget.taken.pop(self.pod.name, None) is not None and accepted:
            budget.taken[self.pod.name] = now + _SHOWS_WITHIN
        if answer.kind == "budget" and unchanged and not self.is_retry:
            budget.refusal = Reason("budget", answer.message, (budget.key,))
            # Also sent for a race with the pod's own status, after which no event may come.
            budget.asked_back_at = now + (answer.retry_after or math.inf)
        if self.is_retry or answer.kind in ("accepted", "budget"):
            # A retry that gets through proves the cache wrong, so more may be allowed.
            is_wrong = self.is_retry and accepted and unchanged
            budget.tried_at[tuple(each.key for each in others)] = -math.inf if is_wrong else now


@dataclass(slots=True)
class Coverage:
    """What the ledger remembers of one pod. The pod's drain keeps it, so it goes with the pod."""

    budgets: Sequence[Budget] = ()
    matched: tuple[int, Mapping[str, str]] | None = None
    refused: Permit | None = field(default=None, repr=False)
    """The last eviction of this pod that a budget refused."""


class Ledger:
    def __init__(self) -> None:
        self._by_namespace: dict[str, dict[str, Budget]] = {}
        self._selectors_changed = 0

    def put(self, document: Mapping[str, Any]) -> None:
        metadata = document["metadata"]
        namespace, uid = metadata["namespace"], metadata["uid"]
        budgets = self._by_namespace.setdefault(namespace, {})
        state = State.parse(document)
        if (budget := budgets.get(uid)) is None:
            budgets[uid] = Budget(f"{namespace}/{metadata['name']}", state)
            self._selectors_changed += 1
        else:
            self._selectors_changed += budget.state.selector != state.selector
            budget.update(state, asyncio.get_running_loop().time())

    def remove(self, document: Mapping[str, Any]) -> None:
        namespace = document["metadata"]["namespace"]
        budgets = self._by_namespace.get(namespace, {})
        budgets.pop(document["metadata"]["uid"], None)
        if not budgets:
            self._by_namespace.pop(namespace, None)
        self._selectors_changed += 1

    def covering(self, pod: Pod, coverage: Coverage) -> Sequence[Budget]:
        """The budgets that the server would consult."""
        if pod.finished or pod.terminating or pod.phase == "Pending":
            return ()
        if coverage.matched != (self._selectors_changed, pod.labels):
            coverage.matched = (self._selectors_changed, pod.labels)
            candidates = self._by_namespace.get(pod.namespace, {}).values()
            covering = (budget for budget in candidates if budget.covers(pod))
            coverage.budgets = sorted(covering, key=lambda budget: budget.key)
        return coverage.budgets

    def obstacle(self, pod: Pod, coverage: Coverage, alarm: Alarm, spent: int = 0) -> Reason | None:
        """Why the server would refuse to evict a pod, after `spent` others of its budget."""
        budgets = self.covering(pod, coverage)
        if not budgets:
            return None
        if len(budgets) > 1:
            keys = tuple(budget.key for budget in budgets)
            message = f"the server evicts no pod that has several budgets: {', '.join(keys)}"
            return Reason("several_budgets", message, keys)
        (budget,), last = budgets, coverage.refused
        if budget.exempts(pod):
            # Another pod's refusal says nothing about this one; its own does.
            if last is None or last.is_outdated(pod, budgets):
                return None
        elif budget.free_slots(alarm) > spent:
            return None
        return budget.why_closed(alarm)

    def request(self, pod: Pod, coverage: Coverage, alarm: Alarm, retry: float) -> Permit | Reason:
        """Take a slot, or the budget's safety retry if that is due; or else say what blocks."""
        budgets = self.covering(pod, coverage)
        if not budgets:
            return Permit(pod)
        obstacle, (budget, *others) = self.obstacle(pod, coverage, alarm), budgets
        if obstacle is not None:
            if not budget.take_retry(tuple(each.key for each in others), retry, alarm):
                return obstacle
        elif not budget.exempts(pod):
            budget.taken[pod.name] = math.inf
        return Permit(pod, budgets, _versions(budgets), is_retry=obstacle is not None)


def _versions(budgets: Sequence[Budget]) -> tuple[str, ...]:
    return tuple(budget.state.version for budget in budgets)


def _selector(spec: Mapping[str, Any] | None) -> LabelSelector | None:
    """None matches no pod, while an empty selector matches every pod of the namespace."""
    try:
        return None if spec is None else label_selector_from_spec(spec)
    except SelectorError:
        return None

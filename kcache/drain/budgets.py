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
from typing import Any, Literal

from kcache.drain.alarm import Alarm
from kcache.drain.pods import Pod
from kcache.drain.reports import Reason
from kcache.objects.errors import SelectorError
from kcache.objects.labels import LabelSelector, label_selector_from_spec

Verdict = Literal["accepted", "refused", "unknown"]

# An accepted eviction shows in its budget within milliseconds, unless it cost the budget nothing.
_SHOWS_WITHIN = 5.0
# Between a pod's end and its replacement, a sound budget expects no more pods than it needs.
_SETTLES_WITHIN = 60.0


class Budget:
    """One PodDisruptionBudget: its cached state, and what drains have learned since."""

    def __init__(self, key: str, uid: str) -> None:
        self.key = key
        self.uid = uid
        self.version = ""
        self.selector: LabelSelector | None = None
        self.refusal: Reason | None = None
        """The server's, if it refused an eviction that this version seemed to allow."""
        self.taken: dict[str, float] = {}
        """By pod name, slots that this version does not show as spent, and when each lapses."""
        self.retry_at: dict[tuple[str, ...], float] = {}
        """The next safety retry for pods under this budget and these others, usually none."""
        self._generation = 0
        self._active_at = -math.inf

    def update(self, document: Mapping[str, Any], now: float) -> None:
        metadata, spec = document["metadata"], document.get("spec") or {}
        status = document.get("status") or {}
        disrupted = status.get("disruptedPods") or {}
        generation = metadata.get("generation") or 0
        self.allowed: int = status.get("disruptionsAllowed") or 0
        if generation != self._generation:
            self._active_at = -math.inf
        elif self._was_active:
            self._active_at = now
        self._was_active: bool = bool(disrupted) or self.allowed > 0
        self._generation, self._disrupted = generation, bool(disrupted)
        self.version, self.refusal = metadata["resourceVersion"], None
        self.selector = _selector(spec.get("selector"))
        self._current = (status.get("observedGeneration") or 0) >= generation
        self._healthy: int = status.get("currentHealthy") or 0
        self._desired: int = status.get("desiredHealthy") or 0
        self._expected: int = status.get("expectedPods") or 0
        self._frees_unready = spec.get("unhealthyPodEvictionPolicy") == "AlwaysAllow"
        self._zero = spec.get("maxUnavailable") in (0, "0%") or spec.get("minAvailable") == "100%"
        failures = (c for c in status.get("conditions") or () if c.get("reason") == "SyncFailed")
        self._trouble = next((each.get("message") for each in failures), None)
        # Only evictions still in flight can be missing from a version that has just come.
        self.taken = {
            name: lapse
            for name, lapse in self.taken.items()
            if math.isinf(lapse) and name not in disrupted
        }

    def exempts(self, pod: Pod) -> bool:
        """Whether the server lets this pod go without spending the budget."""
        return not pod.ready and (self._frees_unready or self._healthy >= self._desired > 0)

    def free_slots(self, alarm: Alarm) -> int:
        if self.refusal is not None or not self._current:
            return 0
        return self.allowed - sum(not alarm.reached(lapse) for lapse in self.taken.values())

    def why_closed(self, alarm: Alarm) -> Reason:
        if self.refusal is not None:
            return self.refusal
        state = f"needs {self._desired} healthy pods and has {self._healthy}"
        if not self._current:
            state = "is still being processed by the disruption controller"
        elif self._trouble:
            state = f"cannot be computed: {self._trouble}"
        elif self.allowed > 0:
            state = "has given its free slots to other evictions"
        elif self._never_allows(alarm):
            message = f"the budget {self.key} allows no eviction even when all its pods are healthy"
            return Reason("budget_never_allows", message, (self.key,))
        return Reason("budget", f"the budget {self.key} {state}", (self.key,))

    def _never_allows(self, alarm: Alarm) -> bool:
        if self._disrupted:
            return False
        needs_all = 0 < self._expected <= self._desired
        return self._zero or (needs_all and alarm.reached(self._active_at + _SETTLES_WITHIN))


@dataclass(slots=True)
class Permit:
    """Leave to send one eviction. It must be settled, whatever becomes of the request."""

    pod: Pod
    budgets: Sequence[Budget] = ()
    versions: Sequence[str] = ()
    is_retry: bool = False
    interval: float = 0.0

    def settle(self, verdict: Verdict, message: str = "") -> None:
        if not self.budgets:
            return
        now, (budget, *others) = asyncio.get_running_loop().time(), self.budgets
        unchanged = budget.version == self.versions[0]
        if budget.taken.pop(self.pod.name, None) is not None and verdict == "accepted":
            budget.taken[self.pod.name] = now + _SHOWS_WITHIN
        if verdict == "refused" and unchanged and not self.is_retry:
            budget.refusal = Reason("budget", message, (budget.key,))
        group = tuple(other.uid for other in others)
        if self.is_retry and verdict == "accepted" and unchanged:
            budget.retry_at[group] = now  # The cache is wrong, so more may be allowed.
        elif self.is_retry or verdict != "unknown":
            budget.retry_at[group] = _next_retry(now, self.interval)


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
        if uid not in budgets:
            budgets[uid] = Budget(f"{namespace}/{metadata['name']}", uid)
        before = budgets[uid].selector
        budgets[uid].update(document, asyncio.get_running_loop().time())
        self._selectors_changed += budgets[uid].selector != before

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
            coverage.budgets = sorted(
                (
                    b
                    for b in candidates
                    if b.selector is not None and b.selector.matches(pod.labels)
                ),
                key=lambda budget: budget.key,
            )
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
            if last is None or last.pod != pod or last.versions != [budget.version]:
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
            group = tuple(other.uid for other in others)
            if group not in budget.retry_at:
                budget.retry_at[group] = _next_retry(alarm.now, retry)
            if not alarm.reached(budget.retry_at[group]):
                return obstacle
            budget.retry_at[group] = math.inf  # Until this one is settled.
        elif not budget.exempts(pod):
            budget.taken[pod.name] = math.inf
        return Permit(pod, budgets, [each.version for each in budgets], obstacle is not None, retry)


def _next_retry(now: float, interval: float) -> float:
    # Budgets that closed together must not be retried together.
    return now + interval * random.uniform(1, 1.2)


def _selector(spec: Mapping[str, Any] | None) -> LabelSelector | None:
    """None matches no pod, while an empty selector matches every pod of the namespace."""
    try:
        return None if spec is None else label_selector_from_spec(spec)
    except SelectorError:
        return None

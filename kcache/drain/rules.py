"""Per-pod policy: whether a drain evicts a pod, leaves it or waits for it, and in which order."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

from kcache.objects.labels import parse_label_selector
from kcache.util.checks import check_text

Action = Literal["evict", "skip", "wait"]


@dataclass(frozen=True, slots=True)
class DrainRule:
    """What a drain does with the pods that match `namespace` and `label_selector`.

    Attributes:
        action: `evict` them, `skip` them, or `wait` until they finish or go by themselves.
        order: A pod is evicted only once all pods of a lower order have gone. By default it
            is 0, or for a system-critical pod its priority, which is 2,000,000,000 or more.

    A function in `rules` is asked again whenever its pod changes. If it raises, the pod is not
    evicted and the drain fails. No rule can evict a mirror pod or a DaemonSet's pod.
    """

    action: Action = "evict"
    _: KW_ONLY
    order: int | None = None
    namespace: str | None = None
    label_selector: str | None = None

    def __post_init__(self) -> None:
        if self.action not in get_args(Action):
            raise ValueError(f"action must be 'evict', 'skip' or 'wait', not {self.action!r}")
        if self.order is not None and type(self.order) is not int:
            raise TypeError(f"order must be a whole number, not {self.order!r}")
        # An unset variable often arrives as "", and must not make a rule match every pod.
        if self.namespace is not None:
            check_text("namespace", self.namespace)
        if self.label_selector is not None:
            check_text("label_selector", self.label_selector)
            parse_label_selector(self.label_selector)

    def matches(self, pod: dict[str, Any]) -> bool:
        metadata, selector = pod["metadata"], parse_label_selector(self.label_selector or "")
        in_namespace = self.namespace in (None, metadata["namespace"])
        return in_namespace and selector.matches(metadata.get("labels"))


RuleFunction = Callable[[dict[str, Any]], DrainRule | None]
Rules = tuple[DrainRule | RuleFunction, ...]


def check_rules(rules: Iterable[DrainRule | RuleFunction] | RuleFunction) -> Rules:
    listed = tuple(rules) if isinstance(rules, Iterable) else (rules,)
    if not all(isinstance(rule, DrainRule) or callable(rule) for rule in listed):
        raise TypeError(f"rules must be DrainRules or functions that return one, not {rules!r}")
    return listed


def find_rule(rules: Rules, pod: dict[str, Any]) -> DrainRule:
    """The first rule that matches a pod. Raises whatever a user's function raises."""
    for each in rules:
        rule = each if isinstance(each, DrainRule) else each(pod)
        if not isinstance(rule, DrainRule | None):
            raise TypeError(f"a rule must return a DrainRule or None, not a {type(rule).__name__}")
        if rule is not None and rule.matches(pod):
            return rule
    return DrainRule()

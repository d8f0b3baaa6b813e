"""Label selectors, with the apiserver's grammar and meaning."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from cachetools.func import lru_cache

from kcache.errors import SelectorError

Operator = Literal["in", "notin", "exists", "absent", ">", "<"]

_TOKEN = re.compile(r"==|!=|[=!(),<>]|[^=!(),<> \t\r\n]+")
_SYMBOLS = frozenset(["==", "!=", "=", "!", "(", ")", ",", "<", ">", ""])
_NAME = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
_DOMAIN = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
_NAME_RULE = "at most 63 letters, digits, '-', '_' or '.', with a letter or digit at each end"


@dataclass(frozen=True, slots=True)
class LabelRequirement:
    """One clause of a selector. `a=b` is held as `a in (b)`, and `a!=b` as `a notin (b)`."""

    key: str
    operator: Operator
    values: frozenset[str] = frozenset()

    def matches(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        match self.operator:
            case "in":
                return value in self.values
            case "notin":
                return value not in self.values
            case "exists":
                return value is not None
            case "absent":
                return value is None
        if value is None or not _is_integer(value):
            return False
        (bound,) = self.values
        return int(value) > int(bound) if self.operator == ">" else int(value) < int(bound)

    def implies(self, other: LabelRequirement) -> bool:
        """Whether all that this matches is sure to match `other`. False when in doubt."""
        if self.key != other.key:
            return False
        if self.operator == "in":
            return all(other.matches({self.key: value}) for value in self.values)
        if self.operator == "absent":
            return other.matches({})
        if self.operator == other.operator == "notin":
            return self.values >= other.values
        return self == other or (other.operator == "exists" and self.operator != "notin")

    def __str__(self) -> str:
        values = ",".join(sorted(self.values))
        match self.operator:
            case "exists":
                return self.key
            case "absent":
                return f"!{self.key}"
            case "in" | "notin" if len(self.values) > 1:
                return f"{self.key} {self.operator} ({values})"
        symbol = {"in": "=", "notin": "!="}.get(self.operator, self.operator)
        return f"{self.key}{symbol}{values}"


@dataclass(frozen=True, slots=True)
class LabelSelector:
    """Requirements that must all hold. Their order and spacing do not affect equality."""

    requirements: frozenset[LabelRequirement] = frozenset()

    def matches(self, labels: Mapping[str, str] | None) -> bool:
        labels = labels or {}
        return all(requirement.matches(labels) for requirement in self.requirements)

    def implies(self, other: LabelSelector) -> bool:
        return all(
            any(mine.implies(theirs) for mine in self.requirements) for theirs in other.requirements
        )

    def __bool__(self) -> bool:
        return bool(self.requirements)

    def __str__(self) -> str:
        return ",".join(sorted(map(str, self.requirements)))


@lru_cache(maxsize=1024)
def parse_label_selector(text: str) -> LabelSelector:
    """Parse a selector such as `app=web,tier in (a,b),!canary`, or raise SelectorError."""
    return LabelSelector(frozenset(_Parser(text).requirements()))


def label_selector_from_spec(spec: Mapping[str, Any]) -> LabelSelector:
    """Convert the `{matchLabels, matchExpressions}` form that objects carry."""
    operators: dict[str, Operator] = {
        "In": "in",
        "NotIn": "notin",
        "Exists": "exists",
        "DoesNotExist": "absent",
    }
    requirements = {
        LabelRequirement(key, "in", frozenset([value]))
        for key, value in (spec.get("matchLabels") or {}).items()
    }
    for expression in spec.get("matchExpressions") or ():
        name = expression.get("operator")
        if name not in operators:
            raise SelectorError(f"{name!r} is not a label selector operator", str(name), 0)
        values = frozenset(expression.get("values") or ())
        requirements.add(LabelRequirement(expression["key"], operators[name], values))
    return LabelSelector(frozenset(requirements))


def _is_integer(text: str) -> bool:
    # Stricter than int(), which takes "1_000"; the server parses to 64 bits.
    return text.isascii() and text.isdigit() and len(text) <= 63 and int(text) < 2**63


def _is_key(text: str) -> bool:
    prefix, slash, name = text.rpartition("/")
    if slash and not (len(prefix) <= 253 and _DOMAIN.fullmatch(prefix)):
        return False
    return _NAME.fullmatch(name) is not None


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        # Reversed, so that the next token is last. The empty token marks the end.
        self._tokens = [(found[0], found.start()) for found in _TOKEN.finditer(text)]
        self._tokens.append(("", len(text)))
        self._tokens.reverse()

    def requirements(self) -> Iterator[LabelRequirement]:
        if not self._next:
            return
        yield self._requirement()
        while self._accept(","):
            yield self._requirement()
        if self._next:
            self._expected("',' or 'end of string'")

    def _requirement(self) -> LabelRequirement:
        negated = self._accept("!")
        if self._next in _SYMBOLS:
            self._expected("identifier")
        if not _is_key(self._next):
            self._fail(
                f"invalid label key {self._next!r}: an optional 'domain/', then {_NAME_RULE}"
            )
        key = self._take()
        if negated or self._next in ("", ","):
            return LabelRequirement(key, "absent" if negated else "exists")
        if self._accept("=") or self._accept("=="):
            return LabelRequirement(key, "in", frozenset([self._value()]))
        if self._accept("!="):
            return LabelRequirement(key, "notin", frozenset([self._value()]))
        if self._accept("in"):
            return LabelRequirement(key, "in", self._values())
        if self._accept("notin"):
            return LabelRequirement(key, "notin", self._values())
        if self._accept(">"):
            return LabelRequirement(key, ">", self._bound())
        if self._accept("<"):
            return LabelRequirement(key, "<", self._bound())
        self._expected("in, notin, =, ==, !=, gt, lt")

    def _value(self) -> str:
        if self._next in _SYMBOLS:
            return ""
        if not _NAME.fullmatch(self._next):
            self._fail(f"invalid label value {self._next!r}: {_NAME_RULE}")
        return self._take()

    def _values(self) -> frozenset[str]:
        if not self._accept("("):
            self._expected("'('")
        values = {self._value()}
        commas_in_a_row = 0
        while self._accept(","):
            values.add(value := self._value())
            commas_in_a_row = 0 if value else commas_in_a_row + 1
        # The server reads doubled commas in pairs, and wants something after each pair.
        if commas_in_a_row and commas_in_a_row % 2 == 0:
            self._expected("',', or identifier")
        if not self._accept(")"):
            self._expected("',' or ')'")
        return frozenset(values)

    def _bound(self) -> frozenset[str]:
        if not _is_integer(self._next):
            self._expected("a whole number")
        return frozenset([self._take()])

    @property
    def _next(self) -> str:
        return self._tokens[-1][0]

    def _take(self) -> str:
        return self._tokens.pop()[0]

    def _accept(self, token: str) -> bool:
        return self._next == token and bool(self._take())

    def _expected(self, what: str) -> NoReturn:
        self._fail(f"found '{self._next}', expected: {what}")

    def _fail(self, problem: str) -> NoReturn:
        raise SelectorError(problem, self._text, self._tokens[-1][1])

"""A choice among the objects of one resource: the scope of a watch, or the subject of a read."""

from __future__ import annotations

import re
from typing import NamedTuple

from kcache.objects.fields import FieldRequirement, FieldSelector, parse_field_selector
from kcache.objects.labels import LabelSelector, parse_label_selector
from kcache.objects.packing import Header, split_key

_NAMESPACE = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


def is_namespace(text: str) -> bool:
    return _NAMESPACE.fullmatch(text) is not None


class Query(NamedTuple):
    """A namespace, or None for all, and the selectors that objects in it must match."""

    namespace: str | None = None
    labels: LabelSelector = LabelSelector()
    fields: FieldSelector = FieldSelector()

    @classmethod
    def parse(
        cls, namespace: str | None, label_selector: str | None, field_selector: str | None
    ) -> Query:
        for name, text in (("label_selector", label_selector), ("field_selector", field_selector)):
            if not isinstance(text, str | None):
                raise TypeError(f"{name} must be a string such as 'a=b', not {type(text).__name__}")
        labels = parse_label_selector(label_selector or "")
        return cls(namespace, labels, parse_field_selector(field_selector or ""))

    def named(self, name: str) -> Query:
        """This, narrowed to the objects of one name."""
        requirements = self.fields.requirements | {FieldRequirement("metadata.name", name)}
        return self._replace(fields=FieldSelector(requirements))

    @property
    def is_filtered(self) -> bool:
        return bool(self.labels or self.fields)

    def required(self, path: str) -> str | None:
        """The value that this demands of a field, if any."""
        for requirement in self.fields.requirements:
            if requirement.equal and requirement.key == path:
                return requirement.value
        return None

    def excludes(self, path: str, value: str) -> bool:
        """Whether no object with this value in a field can match."""
        return any(
            each.key == path and not each.matches(value) for each in self.fields.requirements
        )

    def without(self, path: str) -> Query:
        """This, less what it demands of a field."""
        kept = frozenset(each for each in self.fields.requirements if each.key != path)
        return self._replace(fields=FieldSelector(kept))

    def can_judge(self, header: Header) -> bool:
        """Whether a header has every field that this selects on."""
        return all(header.has_field(requirement.key) for requirement in self.fields.requirements)

    def of_key(self, key: str) -> Query:
        """This, narrowed to one object."""
        namespace, name = split_key(key)
        return self._replace(namespace=namespace).named(name)

    @property
    def selects_by_state(self) -> bool:
        """Whether an object can leave this without being deleted."""
        fields = self.fields.requirements
        return bool(self.labels) or any(not each.key.startswith("metadata.") for each in fields)

    def matches(self, header: Header) -> bool:
        if self.namespace is not None and header.namespace != self.namespace:
            return False
        for field in self.fields.requirements:
            if not field.matches(header.field(field.key)):
                return False
        return not self.labels.requirements or self.labels.matches(header.labels)

    def covers(self, other: Query) -> bool:
        """Whether everything that `other` could match is sure to be among this one's objects."""
        return (
            self.namespace in (None, other.namespace)
            and self.fields.requirements <= other.fields.requirements
            and other.labels.implies(self.labels)
        )

    def can_lose_to(self, other: Query) -> bool:
        """Whether a change to an object can take it out of this, and into `other`."""
        return (
            self.selects_by_state
            and other.selects_by_state
            and self.overlaps(other.namespace)
            and not self._replace(namespace=None).covers(other)
        )

    def overlaps(self, namespace: str | None) -> bool:
        """Whether this can have objects of that namespace, or of any for None."""
        return namespace is None or self.namespace in (None, namespace)

    def within(self, scope: Query) -> Query:
        """What is left to check of objects known to be in `scope`."""
        if not scope.fields:
            return self
        return self._replace(
            fields=FieldSelector(self.fields.requirements - scope.fields.requirements)
        )

    def parameters(self) -> list[tuple[str, str]]:
        selectors = (("labelSelector", self.labels), ("fieldSelector", self.fields))
        return [(name, str(selector)) for name, selector in selectors if selector]

    def describe(self, *, namespaced: bool = True) -> str:
        if self.namespace is not None:
            where = f"in namespace {self.namespace}"
        else:
            where = "in all namespaces" if namespaced else "in the cluster"
        selectors = ",".join(text for _, text in self.parameters())
        return f"{where} with {selectors}" if selectors else where

"""The arguments that say what an informer watches."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypedDict

from kcache.objects.queries import Query, is_namespace
from kcache.objects.resources import custom_name, version_and_kind

Transform = Callable[[dict[str, Any]], dict[str, Any]]


class ScopeOptions(TypedDict, total=False):
    """The options of `ApiClient.informer` that say what is watched and kept."""

    namespace: str | Iterable[str] | None
    label_selector: str | None
    field_selector: str | None
    metadata_only: bool
    transform: Transform | None


def parse_scopes(
    namespace: str | Iterable[str] | None, label_selector: str | None, field_selector: str | None
) -> tuple[Query, ...]:
    """One scope for each namespace, as a watch covers either one or all."""
    scope = Query.parse(None, label_selector, field_selector)
    if namespace is None:
        return (scope,)
    names = {namespace} if isinstance(namespace, str) else set(namespace)
    if not names:
        raise ValueError("the set of namespaces is empty; pass namespace=None for all of them")
    for name in names:
        if not (isinstance(name, str) and is_namespace(name)):
            raise ValueError(f"{name!r} is not a namespace name; pass namespace=None for all")
    return tuple(scope._replace(namespace=name) for name in sorted(names))


def name_of(resource: str | type) -> str:
    """How to speak of a resource before discovery has been asked. Rejects what cannot be one."""
    if isinstance(resource, type):
        if not custom_name(resource):
            version_and_kind(resource)
        return resource.__name__
    if not isinstance(resource, str):
        raise TypeError(
            "name a resource by a model class such as V1Pod or a string such as"
            f" 'widgets.example.com', not by a {type(resource).__name__}"
        )
    return resource

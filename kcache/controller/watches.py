"""What a controller watches, in one cluster or in many, and the keys that each change gives."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import (
    AsyncIterator,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from kcache import ApiClient, Cached, Error, Event, Informer, InvalidObjectError, Resource
from kcache.controller.documents import field
from kcache.controller.keys import Key
from kcache.informers.scopes import ScopeOptions
from kcache.objects.resources import custom_name
from kcache.util import backoff
from kcache.util.checks import check_function
from kcache.util.log import get_logger

UpdateFilter = Callable[[Any, Any], object]
KeysFunction = Callable[[Any], Key | Iterable[Key] | None]
ClusterWork = Callable[[str, ApiClient], Coroutine[Any, Any, None]]

_REDUCTIONS = ("label_selector", "field_selector", "metadata_only", "transform")

_log = get_logger(__name__)


class Scope(ScopeOptions, total=False):
    """All the options of `ApiClient.informer`."""

    raw: bool


@runtime_checkable
class Clusters(Protocol):
    """What a controller needs of a `kcache.fleet.Fleet`, whose package imports this one."""

    @property
    def unhealthy(self) -> Mapping[str, str]: ...
    def __iter__(self) -> Iterator[str]: ...
    def __getitem__(self, cluster: str, /) -> ApiClient: ...
    def __contains__(self, cluster: object, /) -> bool: ...
    async def run_per_cluster(self, work: ClusterWork) -> None: ...


def healthy_clients(source: ApiClient | Clusters) -> dict[str | None, ApiClient]:
    """By cluster name, which is None for a client on its own."""
    if isinstance(source, ApiClient):
        return {None: source}
    return {name: source[name] for name in source if name not in source.unhealthy}


def checked_scope(resource: str | type, scope: Scope) -> Scope:
    """Raise now what `informer` would raise later, perhaps only when a cluster joins."""
    if unknown := scope.keys() - Scope.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    scope = scope.copy()
    if not isinstance(namespace := scope.get("namespace"), str | None):
        scope["namespace"] = tuple(namespace)  # It is read more than once.
    if scope.get("transform") is not None:
        check_function("transform", scope["transform"])
    Cached(
        resource,
        namespace=scope.get("namespace"),
        label_selector=scope.get("label_selector"),
        field_selector=scope.get("field_selector"),
    )
    return scope


@dataclass(slots=True, eq=False)
class Watch:
    """A resource that a controller follows, and how its changes are filtered and mapped."""

    source: ApiClient | Clusters
    resource: str | type
    scope: Scope
    update_filter: UpdateFilter | None = None
    keys: KeysFunction | None = None
    """For a watch with a mapping function."""
    owned: bool = False
    resync: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.source, ApiClient | Clusters):
            kind = f"{type(self.source).__module__}.{type(self.source).__name__}"
            raise TypeError(f"a controller needs a kcache.ApiClient or a Fleet, not a {kind}")
        if self.update_filter is not None:
            check_function("update_filter", self.update_filter)
        self.scope = checked_scope(self.resource, self.scope)

    @property
    def needs_old(self) -> bool:
        return bool(self.update_filter or self.keys or self.owned)

    @property
    def is_typed(self) -> bool:
        """Its informer then gives dicts, so that invalid objects give keys like any others."""
        return bool(custom_name(self.resource)) and not self.scope.get("raw")

    def shown(self, cached: Any) -> Any:
        """An object of its informer, as the program is given it."""
        model: Any = self.resource
        return model.from_dict(cached) if self.is_typed and cached is not None else cached

    def passes(self, event: Event[Any]) -> bool:
        if self.update_filter is None or event.type != "MODIFIED" or event.resync:
            return True
        try:
            return bool(self.update_filter(self.shown(event.old), self.shown(event.object)))
        except InvalidObjectError:
            return True
        except Exception:
            _log.exception("update filter failed, so the update passes", object=event.name)
            return True

    def mapped(self, item: Any) -> list[Key]:
        assert self.keys is not None
        result = self.keys(self.shown(item))
        keys = [result] if isinstance(result, Key) else list(result or ())
        for key in keys:
            if not isinstance(key, Key):
                raise TypeError(f"a mapping function must give Keys, not a {type(key).__name__}")
        return keys


def cached_whole(informers: Mapping[Watch, Informer[Any]]) -> Iterator[tuple[Resource, str | None]]:
    """The resources that are watched with no selector or reduction, with each one's namespaces."""
    for watch, informer in informers.items():
        if not any(watch.scope.get(name) for name in _REDUCTIONS):
            for scope in Cached(watch.resource, namespace=watch.scope.get("namespace")).scopes:
                yield informer.resource, scope.namespace


def owners_of(item: Any, owners: Informer[Any]) -> Iterator[Key]:
    """The keys of those of an object's owners that `owners` holds."""
    metadata, resource = field(item, "metadata"), owners.resource
    namespace = field(metadata, "namespace") if resource.namespaced else None
    for reference in field(metadata, "ownerReferences") or ():
        group = field(reference, "apiVersion").rpartition("/")[0]
        if (group, field(reference, "kind")) == (resource.group, resource.kind):
            key = Key(field(reference, "name"), namespace)
            # Skip owners that are not cached. One outside the controller's selectors would look
            # deleted to `reconcile`, and a new one is reconciled when its own event arrives.
            if str(key) in owners.by_key:
                yield key


@contextlib.asynccontextmanager
async def opened(
    api: ApiClient, watches: Sequence[Watch]
) -> AsyncIterator[dict[Watch, Informer[Any]]]:
    """Informers that have been started together, and may not have synced."""
    async with contextlib.AsyncExitStack() as stack:
        informers = {}
        for watch in watches:
            scope: Scope = {**watch.scope, "raw": True} if watch.is_typed else watch.scope
            informers[watch] = api.informer(watch.resource, **scope)
            stack.push_async_callback(informers[watch].close)
        yield informers


async def retry_forever(attempt: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Retry a wait on one cluster of a fleet. Its informers log the errors, so this does not."""
    for failures in itertools.count(1):
        with contextlib.suppress(Error):
            return await attempt()
        await asyncio.sleep(backoff.RECONNECT.delay(failures))

"""Informers whose objects are instances of a `kcache.CustomResource` class.

The cache holds the server's JSON, as for any other holder, and each object is validated as it is
handed out. One that is not valid must neither stop the others nor pass for a deleted one.
"""

from __future__ import annotations

import builtins
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from cachetools import LRUCache

from kcache.errors import InvalidObjectError
from kcache.informers.handle import InformerHandle, Wanted
from kcache.informers.informer import Informer
from kcache.informers.subscriber import Handlers
from kcache.informers.subscriptions import Event, Events, Subscription
from kcache.objects.documents import dig
from kcache.objects.packing import key_of
from kcache.objects.resources import custom_name
from kcache.util.checks import check_function
from kcache.util.log import get_logger

T = TypeVar("T")
_Document = dict[str, Any]
_Parse = Callable[[_Document], Any]

_MOST_REMEMBERED = 10_000

_log = get_logger("kcache.informers")


def informer_for(
    wanted: Wanted, open: Callable[[Wanted], InformerHandle], *, raw: bool, client: object
) -> Informer[Any]:
    if raw or not custom_name(wanted.resource):
        return Informer(open(wanted), raw=raw, client=client)
    if wanted.metadata_only:
        raise ValueError("metadata alone is no instance of a CustomResource: pass raw=True too")
    return TypedInformer(open(wanted), wanted.resource, client)


class TypedInformer(Informer[T]):
    """Leaves an invalid object out of lists and changes, and raises when asked for it by name."""

    def __init__(self, handle: InformerHandle, model: Any, client: object) -> None:
        super().__init__(handle, raw=True, client=client)
        self._model = model
        self._reported = LRUCache[str, str](_MOST_REMEMBERED)

    def get(self, name: str, namespace: str | None = None) -> T | None:
        document = super().get(name, namespace)
        return None if document is None else self._model.from_dict(document)

    def list(
        self,
        namespace: str | None = None,
        label_selector: str | None = None,
        field_selector: str | None = None,
    ) -> builtins.list[T]:
        return self._valid_among(super().list(namespace, label_selector, field_selector))

    def by_index(self, name: str, value: str) -> builtins.list[T]:
        return self._valid_among(super().by_index(name, value))

    @property
    def by_key(self) -> Mapping[str, T]:
        return _ByKey(super().by_key, self._model.from_dict, self._valid)

    def add_index(self, name: str, function: Callable[[T], str | Iterable[str] | None]) -> None:
        check_function(f"index {name!r}", function)
        super().add_index(name, _Index(self._model, function))

    def add_handler(
        self,
        *,
        on_add: Callable[[T], object] | None = None,
        on_update: Callable[..., object] | None = None,
        on_delete: Callable[[T], object] | None = None,
        old_on_update: bool = False,
        **options: Any,
    ) -> Subscription:
        handlers: Handlers = {"ADDED": on_add, "MODIFIED": on_update, "DELETED": on_delete}
        for handler in handlers.values():
            if handler is not None:
                check_function("a handler", handler)
        changes = _Changes(self._valid, old_on_update)

        def deliver(type: Any, new: Any, old: Any = None) -> object:
            metadata = new.get("metadata", {})
            event = Event(type, new, metadata.get("name"), metadata.get("namespace"), old)
            if (typed := changes.translate(event)) and (handler := handlers[typed.type]):
                return handler(*([] if typed.old is None else [typed.old]), typed.object)
            return None

        return super().add_handler(
            on_add=lambda new: deliver("ADDED", new),
            on_update=lambda old, new: deliver("MODIFIED", new, old),
            on_delete=lambda last: deliver("DELETED", last),
            old_on_update=True,
            **options,
        )

    def events(self, *, old_on_update: bool = False, **options: Any) -> Events[T]:
        documents = super().events(old_on_update=True, **options)
        return _Events(documents, _Changes(self._valid, old_on_update))

    def _valid_among(self, documents: Iterable[Any]) -> builtins.list[T]:
        return [item for item in map(self._valid, documents) if item is not None]

    def _valid(self, document: _Document) -> Any:
        """None for an invalid object, which is reported once for each thing wrong with it."""
        try:
            return self._model.from_dict(document)
        except InvalidObjectError as error:
            if self._reported.get(uid := dig(document, "metadata", "uid")) != str(error):
                self._reported[uid] = str(error)
                _log.error("an object is left out", error=str(error), exc_info=error.__cause__)
            return None


@dataclasses.dataclass(frozen=True)
class _Index:
    """An index function of typed objects. Listers share an index if their functions are equal."""

    model: Any
    function: Callable[[Any], Any]

    def __call__(self, document: Any) -> Any:
        try:
            item = self.model.from_dict(document)
        except InvalidObjectError:
            return None
        return self.function(item)


class _ByKey(Mapping[str, Any]):
    """Has the keys of invalid objects too, since those exist, but not their values."""

    def __init__(self, documents: Mapping[str, Any], parse: _Parse, valid: _Parse) -> None:
        self._documents, self._parse, self._valid = documents, parse, valid

    def __getitem__(self, key: str) -> Any:
        return self._parse(self._documents[key])

    def __contains__(self, key: object) -> bool:
        return key in self._documents

    def __len__(self) -> int:
        return len(self._documents)

    def __iter__(self) -> Iterator[str]:
        return iter(self._documents)

    def items(self) -> Any:
        parsed = {key: self._valid(document) for key, document in self._documents.items()}
        return {key: item for key, item in parsed.items() if item is not None}.items()

    def values(self) -> Any:
        return dict(self.items()).values()


class _Changes:
    """One subscriber's view of changes, in which an invalid object stays as it last was valid."""

    def __init__(self, valid: _Parse, wants_old: bool) -> None:
        self._valid = valid
        self._wants_old = wants_old
        self._last_valid: dict[str, Any] = {}
        """For each object that is invalid now; None if the subscriber has never seen it."""

    def translate(self, event: Event[Any]) -> Event[Any] | None:
        key, new = key_of(event.name, event.namespace), self._valid(event.object)
        was_invalid = key in self._last_valid
        old = self._last_valid.pop(key, None)
        if not was_invalid and event.old is not None and (self._wants_old or new is None):
            old = self._valid(event.old)
        was_seen = event.type != "ADDED" and (old is not None or not was_invalid)
        if event.type == "DELETED":
            last = old if new is None else new
            return dataclasses.replace(event, object=last) if was_seen and last else None
        if new is None:
            self._last_valid[key] = old
            return None
        type = event.type if was_seen else "ADDED"
        old = old if self._wants_old else None
        return dataclasses.replace(event, type=type, object=new, old=old)


class _Events(Events[Any]):
    def __init__(self, documents: Events[Any], changes: _Changes) -> None:
        super().__init__(documents._subscriber, documents)
        self._changes = changes

    async def __anext__(self) -> Event[Any]:
        while (event := self._changes.translate(await super().__anext__())) is None:
            pass
        return event

"""The informers of one client: one for each resource and scope, while anyone holds it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from weakref import WeakValueDictionary

from kcache.consistency import MaxStaleness, ObservationLog, Observations
from kcache.discovery.discovery import Discovery
from kcache.informers.converter import Converter
from kcache.informers.failures import CallbackErrors
from kcache.informers.listwatch import ListWatch, Payer
from kcache.informers.scopes import Transform
from kcache.informers.shared import Interest, SharedInformer
from kcache.objects.codec import ModelCodec
from kcache.objects.compression import Compressor
from kcache.objects.queries import Query
from kcache.objects.resources import Resource
from kcache.transport.transport import Transport
from kcache.util.tasks import Tasks, cancel

_Place = tuple[str, str, str | None, str | None]
"""The group and plural, and the namespace and name to which a scope is confined, if any."""


class InformerPool:
    """Starts an informer for its first holder, and stops it after its last."""

    def __init__(
        self,
        transport: Transport,
        discovery: Discovery,
        codec: ModelCodec | None,
        observations: Observations,
        tasks: Tasks,
        max_staleness: MaxStaleness,
    ) -> None:
        self.informers: dict[SharedInformer, None] = {}
        self._transport = transport
        self._discovery = discovery
        self._codec = codec
        self._observations = observations
        self._tasks = tasks
        self._max_staleness = max_staleness
        self._by_place: dict[_Place, dict[Query, list[SharedInformer]]] = {}
        self._cannot_stream: set[str] = set()
        # Shared between scopes, since one costs as much as hundreds of objects.
        self._compressors: WeakValueDictionary[Hashable, Compressor] = WeakValueDictionary()

    @property
    def is_unreachable(self) -> bool:
        return not self._transport.has_been_answered

    def acquire(
        self,
        holder: object,
        interest: Interest,
        resource: Resource,
        scope: Query,
        *,
        metadata_only: bool = False,
        transform: Transform | None = None,
    ) -> SharedInformer:
        self._tasks.check_usable()
        listwatch = ListWatch(self._transport, resource, scope, metadata_only, Payer())
        listwatch.check_watchable()
        alike = self._by_place.setdefault(_place(listwatch), {}).setdefault(scope, [])
        for informer in alike:
            converter = informer.cache.converter
            shape = converter.resource.version, converter.metadata_only, converter.transform
            if shape == (resource.version, metadata_only, transform):
                break
        else:
            alike.append(informer := self._create(listwatch, transform))
            self.informers[informer] = None
        informer.add_holder(holder, interest)
        return informer

    async def release(self, holder: object, *informers: SharedInformer) -> None:
        # All bookkeeping comes before the first wait, so that a cancellation cannot split it.
        for informer in informers:
            informer.remove_holder(holder)
            if informer.closed:
                self._forget(informer)
        await cancel(*(task for i in informers if i.closed for task in i.tasks))

    def candidates(self, group: str, plural: str, query: Query) -> Iterator[SharedInformer]:
        """The informers whose scope may hold all that the query matches, the widest first."""
        spaces = (None,) if query.namespace is None else (None, query.namespace)
        for namespace in spaces:
            if scopes := self._by_place.get((group, plural, namespace, None)):
                yield from scopes.get(Query(namespace), ())
        name = query.required("metadata.name")
        for namespace in reversed(spaces):
            for confined_to in (None,) if name is None else (name, None):
                scopes = self._by_place.get((group, plural, namespace, confined_to), {})
                # Looked up first, so that a read does not pass a thousand others on its way.
                if query.is_filtered:
                    yield from scopes.get(query, ())
                for scope, informers in scopes.items():
                    if scope.is_filtered and scope != query:
                        yield from informers

    def _create(self, listwatch: ListWatch, transform: Transform | None) -> SharedInformer:
        resource, metadata_only = listwatch.resource, listwatch.metadata_only
        shape = resource.group, resource.plural, metadata_only, id(transform)
        compressor = self._compressors.setdefault(shape, Compressor())
        errors = CallbackErrors(str(listwatch))
        converter = Converter(
            resource,
            self._codec,
            compressor,
            errors,
            metadata_only=metadata_only,
            transform=transform,
        )
        # A metadata-only or transformed cache answers no drop-in read, so it gets a log of its own.
        shared_log = self._observations.of(resource.group, resource.plural)
        return SharedInformer(
            listwatch,
            converter,
            errors,
            shared_log if converter.is_whole else ObservationLog(),
            self._discovery,
            self._tasks,
            max_staleness=self._max_staleness,
            cannot_stream=self._cannot_stream,
        )

    def _forget(self, informer: SharedInformer) -> None:
        del self.informers[informer]
        place, scope = _place(informer.listwatch), informer.cache.scope
        scopes = self._by_place[place]
        scopes[scope].remove(informer)
        if not scopes[scope]:
            del scopes[scope]
        if not scopes:
            del self._by_place[place]


def _place(listwatch: ListWatch) -> _Place:
    resource, scope = listwatch.resource, listwatch.scope
    return resource.group, resource.plural, scope.namespace, scope.required("metadata.name")

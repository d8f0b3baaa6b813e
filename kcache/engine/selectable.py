"""Knows which field selectors the server accepts, since a cache must not answer one it refuses."""

from __future__ import annotations

import contextlib

from cachetools import TTLCache

from kcache.discovery.discovery import Discovery
from kcache.errors import ApiError
from kcache.informers.listwatch import ListWatch
from kcache.informers.shared import SharedInformer
from kcache.objects.fields import FieldRequirement, FieldSelector, selectable_fields
from kcache.objects.queries import Query
from kcache.objects.resources import Resource, is_built_in
from kcache.transport.transport import Transport

# A CRD's `selectableFields` can be edited, so the server is asked again after this long.
_TTL = 300.0


class SelectableFields:
    """Tells whether the server would accept a field selector.

    For a built-in resource that depends on the server's version. For a CRD, a small list tries it.
    """

    def __init__(self, transport: Transport, discovery: Discovery) -> None:
        self._transport = transport
        self._discovery = discovery
        self._minor: int | None = None
        self._custom: TTLCache[tuple[Resource, str], bool] = TTLCache(1024, _TTL)

    def allow(self, informer: SharedInformer, query: Query) -> bool:
        """Whether each field is known to be accepted, and to mean what kcache takes it to."""
        converter = informer.cache.converter
        for requirement in query.within(informer.cache.scope).fields.requirements:
            if (field := converter.packer.fields.get(requirement.key)) is None:
                if not self._custom.get((converter.resource, requirement.key)):
                    return False
            elif field.since > (self._minor or 0):
                return False
        return True

    async def prepare(self, resource: Resource) -> None:
        """Ask for the server's version, if some field of this resource depends on it."""
        fields = selectable_fields(resource.group, resource.plural).values()
        if self._minor is None and any(field.since for field in fields):
            self._minor = await self._discovery.server_minor()

    async def learn(self, informer: SharedInformer, query: Query) -> None:
        resource = informer.listwatch.resource
        await self.prepare(resource)
        if is_built_in(resource.group):
            return
        for requirement in query.within(informer.cache.scope).fields.requirements:
            path = requirement.key
            if not path.startswith("metadata.") and (resource, path) not in self._custom:
                self._custom[resource, path] = False  # Others go live meanwhile, and do not ask.
                with contextlib.suppress(ApiError):
                    self._custom[resource, path] = await self._ask(informer.listwatch, path)

    async def _ask(self, listwatch: ListWatch, path: str) -> bool:
        probe = listwatch.one_name()
        fields = FieldSelector(probe.fields.requirements | {FieldRequirement(path, "")})
        page = await ListWatch(
            self._transport, listwatch.resource, probe._replace(fields=fields)
        ).list()
        # Only for a CRD is a field's name sure to be its place in the object.
        return page.is_of_custom_resource

"""The caches that `cache=[...]` asks for. Reads that they cover wait for their first sync."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from kcache.engine.reads import Read
from kcache.informers.handle import InformerHandle
from kcache.informers.shared import SharedInformer
from kcache.objects.paths import Target
from kcache.objects.queries import Query
from kcache.objects.resources import version_and_kind
from kcache.util import clock


class ExplicitCaches:
    """The informers of the resources in `cache=[...]`, and the names not yet resolved to one."""

    def __init__(self, handles: Iterable[InformerHandle]) -> None:
        self.informers: set[SharedInformer] = set()
        self._unresolved = list(handles)
        for handle in self._unresolved:
            handle.when_resolved(functools.partial(self._resolved, handle))

    async def wait_resolved(self, read: Read, left: Callable[[], float]) -> None:
        """Wait for discovery to say what the entries that may cover a read stand for."""
        for handle in list(self._unresolved):
            if not any(may_answer(scope, read) for scope in handle.wanted.scopes):
                continue
            if isinstance(handle.wanted.resource, str) and not handle.attempts.failures:
                # It could be a short name for anything, but its failure is not this read's.
                await handle.wait_first_attempt(left())
            if not handle.informers and _is_about(handle, read.target):
                await handle.wait_resolved(left())

    def _resolved(self, handle: InformerHandle) -> None:
        self._unresolved.remove(handle)
        self.informers.update(handle.informers)
        for informer in handle.informers:
            informer.cache.freshness.read_at = clock.now()  # So that its first proof is in time.


def may_answer(scope: Query, read: Read) -> bool:
    """A get can be answered by a filtered cache too, if that turns out to hold the object."""
    if read.key is None:
        return scope.covers(read.query)
    in_namespace = scope.namespace in (None, read.target.namespace)
    return in_namespace and scope.required("metadata.name") in (None, read.target.name)


def _is_about(handle: InformerHandle, target: Target) -> bool:
    """Whether an entry that discovery has not resolved is plainly about a URL's resource."""
    if (resource := handle.resource) is not None:
        return (resource.group, resource.version, resource.plural) == target[:3]
    if isinstance(name := handle.wanted.resource, type):
        version, word = version_and_kind(name)
        fits = version == target.version
    else:
        word, _, group = name.partition(".")
        fits = group in ("", target.group, f"{target.version}.{target.group}")
    word = word.lower()
    return fits and target.plural in (word, f"{word}s", f"{word}es", f"{word[:-1]}ies")

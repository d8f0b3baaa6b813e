"""Keeps account of what the fake stores but, unlike a real server, does not act on."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence

from kcache.objects.documents import dig
from kcache.testing.apiserver.messages import Document
from kcache.testing.apiserver.resources import NAMESPACES, Resource
from kcache.testing.apiserver.status import Cause, not_enforced, not_modelled
from kcache.testing.apiserver.store import key_of

_log = logging.getLogger("kcache.testing")


def effects_of(resource: Resource, document: Document) -> Iterator[Cause]:
    """How an object of a built-in kind would change what a real server admits."""
    if "unenforced" in resource.traits:
        yield not_enforced(f"the effect of a {resource.kind}")
    level = dig(document, "metadata", "labels", "pod-security.kubernetes.io/enforce")
    if resource is NAMESPACES and level not in (None, "privileged"):
        yield not_enforced(f"the {level} Pod Security Standard")


class Unenforced:
    """Refuses what is not enforced, or else says it once."""

    def __init__(self, *, allowed: bool) -> None:
        self._allowed = allowed
        self.said: dict[str, None] = {}

    def check(self, causes: Sequence[Cause]) -> None:
        if causes and not self._allowed:
            advice = "With allow_unenforced=True it is stored, to no effect."
            raise not_modelled(causes[0].message, advice)

    def record(self, resource: Resource, document: Document, causes: Sequence[Cause]) -> list[str]:
        """Log and list what has not been said of this object yet, and return that."""
        metadata, new = document["metadata"], []
        subject = f"{resource.kind} {key_of(metadata.get('namespace'), metadata['name'])}"
        for cause in causes:
            text = f"{subject}: kcache's fake apiserver does not enforce {cause.message}"
            if text not in self.said:
                self.said[text] = None
                new.append(text)
                _log.warning(text)
        return new

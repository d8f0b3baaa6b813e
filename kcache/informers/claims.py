"""What a client can know about one object, put as a test of what a cache holds under its key."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from kcache.objects.packing import Packed
from kcache.objects.queries import Query


@dataclass(frozen=True, slots=True)
class Claim:
    """Agrees with nothing. With a version, it says "changed at that version"."""

    lasting: ClassVar[bool] = False
    """Whether a lagging cache can agree now and disagree later, so that it must be kept."""

    def agrees(self, held: Packed | None) -> bool:
        return False

    def needs_asking(self, held: Packed | None) -> bool:
        """Whether a disagreement may never be settled by an event, but only by the server."""
        return False


@dataclass(frozen=True, slots=True)
class Unknown(Claim):
    """It may have changed in any way."""

    def needs_asking(self, held: Packed | None) -> bool:
        return True


@dataclass(frozen=True, slots=True)
class AtVersion(Claim):
    """For servers whose versions have no order."""

    version: str

    def agrees(self, held: Packed | None) -> bool:
        return held is not None and held.version == self.version


@dataclass(frozen=True, slots=True)
class Outside(Claim):
    """It does not match this query; with no query, it is not in the cache's scope at all."""

    lasting: ClassVar[bool] = True
    query: Query | None = None
    dated: bool = True
    """Whether the fence has a version, so that a later object of this name is known as later."""

    def agrees(self, held: Packed | None) -> bool:
        return held is None or (self.query is not None and not self.query.matches(held))

    def needs_asking(self, held: Packed | None) -> bool:
        return not self.dated


@dataclass(frozen=True, slots=True)
class Reached(Claim):
    """The object of this UID has reached a stage that it never leaves, short of vanishing."""

    lasting: ClassVar[bool] = True
    uid: str | None
    expect_present: bool = False
    """Whether an object that the cache has never held is one that it should."""

    def agrees(self, held: Packed | None) -> bool:
        if held is None:
            return not self.expect_present
        return held.uid == self.uid and self.is_at_stage(held)

    def needs_asking(self, held: Packed | None) -> bool:
        # Another UID may be an earlier object of this name or a later one.
        return held is None or held.uid != self.uid

    def is_at_stage(self, held: Packed) -> bool:
        return False


@dataclass(frozen=True, slots=True)
class Gone(Reached):
    pass


@dataclass(frozen=True, slots=True)
class Terminating(Reached):
    grace: int | None = None

    def is_at_stage(self, held: Packed) -> bool:
        document = held.document()
        metadata = document["metadata"]
        grace = metadata.get("deletionGracePeriodSeconds") or 0
        if self.grace is not None and grace > max(self.grace, 0):
            return False
        return bool(metadata.get("deletionTimestamp")) and outlives_deletion(document)


@dataclass(frozen=True, slots=True)
class Bound(Reached):
    def is_at_stage(self, held: Packed) -> bool:
        return bool(held.field("spec.nodeName"))


def outlives_deletion(document: dict[str, object]) -> bool:
    """Whether the server keeps an object that has a `deletionTimestamp`."""
    metadata, spec = document.get("metadata"), document.get("spec")
    if document.get("kind") == "Namespace" and isinstance(spec, dict) and spec.get("finalizers"):
        return True
    return isinstance(metadata, dict) and bool(
        metadata.get("finalizers") or metadata.get("deletionGracePeriodSeconds")
    )

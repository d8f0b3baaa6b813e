"""The rights that a drain can do without, and the one warning that names them."""

from __future__ import annotations

from typing import Literal, NamedTuple

Gain = Literal["lighter", "safer"]


class Right(NamedTuple):
    """A verb on a resource such as `replicasets.apps`, in one namespace or in all."""

    verb: str
    resource: str
    namespace: str | None = None


class MissingRights:
    """Collects the rights that a drainer lacks, so that each is mentioned only once."""

    def __init__(self) -> None:
        self._known: set[tuple[str, str]] = set()
        self._unsaid: dict[Gain, dict[str, list[str]]] = {}

    def note(self, gain: Gain, verbs: str, resource: str) -> None:
        if (verbs, resource) not in self._known:
            self._known.add((verbs, resource))
            self._unsaid.setdefault(gain, {}).setdefault(verbs, []).append(resource)

    def take_advice(self) -> str | None:
        """One sentence about the rights that have been noted since the last call."""
        unsaid, self._unsaid = self._unsaid, {}
        parts = [
            f"{gain} with the right "
            + " and ".join(f"to {verbs} {', '.join(names)}" for verbs, names in rights.items())
            for gain, rights in sorted(unsaid.items())
        ]
        return f"the drain goes on, but would be {'; and '.join(parts)}" if parts else None

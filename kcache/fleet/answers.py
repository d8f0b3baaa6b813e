"""What the clusters of a fleet said, and which of them did not."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import TypeVar

from kcache import Error

T = TypeVar("T")


class ClusterUnavailableError(Error):
    """A cluster is unhealthy, did not answer in time, or has no current cache."""


class Answers(Mapping[str, T]):
    """Results by cluster name. Every cluster that was asked is either here or in `missing`."""

    def __init__(self, outcomes: Mapping[str, T], missing: Mapping[str, Exception]) -> None:
        self._outcomes = dict(sorted(outcomes.items()))
        self.missing: Mapping[str, Exception] = MappingProxyType(dict(sorted(missing.items())))
        """Why each of the other clusters gave no result."""

    @property
    def complete(self) -> bool:
        """Whether every cluster answered."""
        return not self.missing

    def __getitem__(self, cluster: str) -> T:
        return self._outcomes[cluster]

    def __iter__(self) -> Iterator[str]:
        return iter(self._outcomes)

    def __len__(self) -> int:
        return len(self._outcomes)

    def __repr__(self) -> str:
        # Without the results, which may be Secrets.
        return f"<kcache.fleet.Answers from {list(self)}, missing {list(self.missing)}>"

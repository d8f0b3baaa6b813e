"""What the clusters of a fleet said, and which of them did not."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import TypeVar

from kcache import Error

T = TypeVar("T")


class ClusterUnavailableError(Error):
    """A cluster is unhealthy, did not answer in time, or has no current cache."""


class Answers(Mapping[str, T]):
    """Results by cluster name. Every cluster that was asked is either here or in `missing`.

    A cluster that gave no result must not pass for one that has nothing. So looking it up raises
    ClusterUnavailableError, and so does counting or iterating while any is missing.
    """

    def __init__(self, outcomes: Mapping[str, T], missing: Mapping[str, Exception]) -> None:
        self.partial: Mapping[str, T] = MappingProxyType(dict(sorted(outcomes.items())))
        """The results of the clusters that answered, whether or not all did."""
        self.missing: Mapping[str, Exception] = MappingProxyType(dict(sorted(missing.items())))
        """Why each of the other clusters gave no result."""

    @property
    def complete(self) -> bool:
        """Whether every cluster answered."""
        return not self.missing

    def __getitem__(self, cluster: str) -> T:
        self._require([cluster])
        return self.partial[cluster]

    def __iter__(self) -> Iterator[str]:
        self._require(self.missing)
        return iter(self.partial)

    def __len__(self) -> int:
        self._require(self.missing)
        return len(self.partial)

    def __repr__(self) -> str:
        # Without the results, which may be Secrets.
        return f"<kcache.fleet.Answers from {list(self.partial)}, missing {list(self.missing)}>"

    def _require(self, clusters: Iterable[str]) -> None:
        if lacking := [name for name in clusters if name in self.missing]:
            raise ClusterUnavailableError(
                f"there is no answer from {', '.join(lacking)}: `missing` says why, and `partial`"
                " has the other clusters' results"
            ) from self.missing[lacking[0]]

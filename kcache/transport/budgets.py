"""Write budgets: ceilings on what a client asks etcd to store."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from kcache.errors import Error
from kcache.objects.queries import is_namespace
from kcache.objects.resources import version_and_kind
from kcache.util.checks import check_burst, check_count, check_rate


class WriteBudgetError(Error):
    """A write was not sent, because a write budget cannot be applied to it."""


class WriteQueueFullError(WriteBudgetError):
    """A write was not sent, because too many already wait for a write budget."""


@dataclass(frozen=True, slots=True)
class WriteBudget:
    """A ceiling on writes: all of a client's, or those to one resource, one namespace or both.

    The excess waits in order. These are only settings: each client that is given them keeps its
    own count.

    Args:
        resource: A model class, or a name in any of kubectl's spellings. It covers every version
            and subresource. By default, all resources but Leases.
        namespace: One namespace; by default all.
        writes_per_second: A budget needs this, `bytes_per_second`, or both.
        bytes_per_second: Counts the bodies of requests.
        burst: How many writes may go at once; one second's worth by default.
        burst_bytes: How many bytes may go at once; one second's worth by default.
        max_queued: With this many writes waiting, the next raises WriteQueueFullError.
    """

    resource: str | type | None = None
    _: KW_ONLY
    namespace: str | None = None
    writes_per_second: float | None = None
    bytes_per_second: float | None = None
    burst: int | None = None
    burst_bytes: int | None = None
    max_queued: int = 100_000

    def __post_init__(self) -> None:
        if isinstance(self.resource, type):
            version_and_kind(self.resource)
        elif not isinstance(self.resource, str | None):
            raise TypeError(
                "a write budget's resource is a model class such as V1Pod, a string such as"
                f" 'widgets.example.com', or None for all, not {self.resource!r}"
            )
        if self.resource == "":
            raise ValueError("a write budget's resource cannot be empty; None means all")
        if self.namespace is not None and not (
            isinstance(self.namespace, str) and is_namespace(self.namespace)
        ):
            raise ValueError(f"{self.namespace!r} cannot name a namespace; None means all")
        check_rate("writes_per_second", self.writes_per_second)
        check_rate("bytes_per_second", self.bytes_per_second)
        if self.writes_per_second is None and self.bytes_per_second is None:
            raise ValueError("a write budget needs writes_per_second, bytes_per_second or both")
        check_burst("burst", self.burst, "writes_per_second", self.writes_per_second)
        check_burst("burst_bytes", self.burst_bytes, "bytes_per_second", self.bytes_per_second)
        check_count("max_queued", self.max_queued)

    def __str__(self) -> str:
        rates = ((self.writes_per_second, "writes"), (self.bytes_per_second, "bytes"))
        amount = " and ".join(f"{rate:,.10g} {unit}" for rate, unit in rates if rate)
        what = getattr(self.resource, "__name__", self.resource) or "all resources"
        where = f" in namespace {self.namespace}" if self.namespace else ""
        return f"the write budget of {amount} a second for {what}{where}"

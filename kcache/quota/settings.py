"""`LoadQuota`, as users state it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from kcache.objects.labels import parse_label_selector
from kcache.objects.queries import is_namespace
from kcache.objects.resources import version_and_kind
from kcache.quota.limiter import LoadLimiter
from kcache.quota.observer import Observer
from kcache.transport.quotas import OpenInformer, Quota, QuotaLimiter
from kcache.util.checks import check_count, check_rate, check_text
from kcache.util.tasks import Tasks


@dataclass(frozen=True)
class LoadQuota(Quota):
    """An entry for `write_budgets` that holds creates back by the load that they cause.

    It watches the counted resources, so it sees what controllers and kubelets write too. All
    processes with the same quota share it. It needs `changes_per_second`, `max_active` or both.

    Each add, update and delete is one change. Only creates, and applies of new objects, are held.
    The watches start at the first one, with the assumption that each causes 30 changes. One process
    then uses about 90% of the quota, and thirty together about 115%. Creates also slow down while
    the controller falls behind, but never below that first rate for this reason alone.

    An object has finished when it is deleted, when its phase is `Succeeded`, `Completed`, `Failed`
    or `Error`, or when it has a true condition `Complete`, `Completed`, `Succeeded` or `Failed`. A
    suspended Job is unfinished.

    Args:
        resource: Whose creates are held: a model class such as `V1Job`, or a name.
        counting: The resources whose changes are the load. By default, only `resource`.
        changes_per_second: The load to stay at, whoever causes it.
        max_active: How many unfinished objects of `resource` may exist.
        namespace: Hold and count only in this namespace.
        label_selector: Hold and count only objects with such labels, of every counted resource.
        max_queued: With this many creates waiting, the next raises `WriteQueueFullError`.
    """

    resource: str | type
    _: KW_ONLY
    counting: Sequence[str | type] | None = None
    changes_per_second: float | None = None
    max_active: int | None = None
    namespace: str | None = None
    label_selector: str | None = None
    max_queued: int = 100_000

    def __post_init__(self) -> None:
        if self.counting is not None:
            if isinstance(self.counting, str) or not isinstance(self.counting, Sequence):
                raise TypeError(f"counting must be a list of resources, not {self.counting!r}")
            if not self.counting:
                raise ValueError("counting cannot be empty; None means the quota's own resource")
            object.__setattr__(self, "counting", tuple(self.counting))
        for resource in self.resource, *(self.counting or ()):
            if isinstance(resource, type):
                version_and_kind(resource)
            else:
                check_text("a resource that is not a model class", resource)
        if self.changes_per_second is None and self.max_active is None:
            raise ValueError("a load quota needs changes_per_second, max_active or both")
        check_rate("changes_per_second", self.changes_per_second)
        if self.max_active is not None:
            check_count("max_active", self.max_active)
        if self.namespace is not None and not (
            isinstance(self.namespace, str) and is_namespace(self.namespace)
        ):
            raise ValueError(f"{self.namespace!r} cannot name a namespace; None means all")
        if self.label_selector is not None:
            check_text("label_selector", self.label_selector)
            parse_label_selector(self.label_selector)
        check_count("max_queued", self.max_queued)

    def __str__(self) -> str:
        limits = (self.changes_per_second, "changes a second"), (self.max_active, "active")
        amount = " and ".join(f"{limit:,.10g} {unit}" for limit, unit in limits if limit)
        what = getattr(self.resource, "__name__", self.resource)
        where = f" in namespace {self.namespace}" if self.namespace else ""
        which = f" with {self.label_selector}" if self.label_selector else ""
        return f"the load quota of {amount} for {what}{where}{which}"

    def start(self, informer: OpenInformer, tasks: Tasks) -> QuotaLimiter:
        """For the client to call. Begins to watch, and gives what holds that client's creates."""
        observer = Observer(
            informer,
            self.resource,
            counting=(self.counting or [self.resource]) if self.changes_per_second else [],
            needs_status=self.max_active is not None,
            namespace=self.namespace,
            label_selector=self.label_selector,
        )
        return LoadLimiter(str(self), observer, tasks, self.changes_per_second, self.max_active)

"""The class that programs use to drain nodes."""

from __future__ import annotations

from typing import Self

from kcache import ApiClient, ApiError, Error, UsageError
from kcache.drain.caches import SharedCaches
from kcache.drain.node_drain import NodeDrain
from kcache.drain.nodes import check_node_name
from kcache.drain.options import Options
from kcache.drain.progress import EventHandler, Progress
from kcache.drain.reports import DrainError, DrainResult, ErrorCode, Failure, RefusedDrainError
from kcache.drain.requests import Requests, is_forbidden
from kcache.objects.labels import parse_label_selector
from kcache.util.checks import check_function


class Drainer:
    """Drains nodes, any number at once. All drainers of one client share caches and knowledge.

    The caches start with the first drain, and stop five minutes after the last or with the
    client. `async with` starts them at once, keeps them, and stops them at its end.

    Times are seconds.

    :param timeout: how long the pods may take to leave, counted from the cordon.
    :param delete_when_stuck: at the timeout, or once the node is unhealthy or deleted, delete its
        pods with no grace period and past their budgets, then its VolumeAttachments.
    :param pod_selector: drain only the pods that match this label selector.
    :param grace_period: in place of each pod's own.
    :param allow_empty_dir: evict pods with emptyDir volumes, whose data is lost.
    :param allow_unmanaged: evict pods that no controller will replace.
    :param skip_daemon_sets: leave DaemonSet pods alone. If False, they stop the drain.
    :param skip_finished: leave pods that have succeeded or failed alone.
    :param skip_terminating_after: stop waiting for a pod this long after its grace period ended.
    :param dry_run: change nothing, and report what could be evicted now.
    :param detach_timeout: how long after a pod's grace period its volumes may stay attached.
    :param reattach_timeout: how long to wait for them to attach elsewhere; 0 for not at all.
    :param unhealthy_after: how long NotReady or ReadonlyFilesystem must last to count as stuck.
    :param retry_interval: how often one eviction is tried against a budget that looks closed.
    :param on_event: a plain or async function, given each DrainEvent of every drain.
    """

    def __init__(
        self,
        api: ApiClient,
        *,
        timeout: float = 7200,
        delete_when_stuck: bool = False,
        pod_selector: str | None = None,
        grace_period: int | None = None,
        allow_empty_dir: bool = False,
        allow_unmanaged: bool = False,
        skip_daemon_sets: bool = True,
        skip_finished: bool = False,
        skip_terminating_after: float | None = None,
        dry_run: bool = False,
        detach_timeout: float = 120,
        reattach_timeout: float = 90,
        unhealthy_after: float = 300,
        retry_interval: float = 300,
        on_event: EventHandler | None = None,
    ) -> None:
        if not isinstance(api, ApiClient):
            kind = f"{type(api).__module__}.{type(api).__name__}"
            raise TypeError(f"a Drainer needs a kcache.ApiClient, not a {kind}")
        if not isinstance(pod_selector, str | None):
            raise TypeError(f"pod_selector must be a string such as 'a=b', not {pod_selector!r}")
        self._options = Options(
            timeout=timeout,
            delete_when_stuck=delete_when_stuck,
            pod_selector=parse_label_selector(pod_selector or ""),
            grace_period=grace_period,
            allow_empty_dir=allow_empty_dir,
            allow_unmanaged=allow_unmanaged,
            skip_daemon_sets=skip_daemon_sets,
            skip_finished=skip_finished,
            skip_terminating_after=skip_terminating_after,
            dry_run=dry_run,
            detach_timeout=detach_timeout,
            reattach_timeout=reattach_timeout,
            unhealthy_after=unhealthy_after,
            retry_interval=retry_interval,
        )
        self._api = api
        self._requests = Requests(api)
        self._handlers = _handlers(on_event)
        self._held: list[SharedCaches] = []

    async def drain(self, node: str, *, on_event: EventHandler | None = None) -> DrainResult:
        """Cordon a node and remove its pods, or raise DrainError. The node stays cordoned.

        Safe to cancel, and to call again. `on_event` is called as well as the drainer's own.
        """
        check_node_name(node)
        handlers = self._handlers + _handlers(on_event)
        caches = SharedCaches.acquire(self._api)
        progress = Progress(node, handlers, caches)
        try:
            run = NodeDrain(node, self._requests, caches, self._options, progress)
            try:
                result = await run.drain()
            except UsageError:
                raise
            except (Failure, Error) as cause:
                error = _as_drain_error(cause, run.result())
                progress.emit("failed", str(error).partition("\n")[0])
                await progress.flush()
                raise error from (None if isinstance(cause, Failure) else cause)
            progress.emit("drained", "dry run finished" if result.dry_run else "drained")
            await progress.flush()
            return result
        finally:
            caches.release(linger=True)
            await progress.close()

    async def cordon(self, node: str) -> bool:
        """Mark a node unschedulable. Whether that changed it, or in a dry run would have."""
        return await self._set_cordon(node, True)

    async def uncordon(self, node: str) -> bool:
        """The reverse of `cordon`. A drain of that node that is under way then fails."""
        return await self._set_cordon(node, False)

    async def __aenter__(self) -> Self:
        self._held.append(caches := SharedCaches.acquire(self._api))
        try:
            await caches.wait_synced()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        caches = self._held.pop()
        caches.release(linger=False)
        await caches.stop_if_idle()

    async def _set_cordon(self, name: str, cordoned: bool) -> bool:
        check_node_name(name)
        differs = (await self._requests.read_node(name)).cordoned != cordoned
        if differs and not self._options.dry_run:
            await self._requests.set_cordon(name, cordoned)
        return differs


def _handlers(on_event: EventHandler | None) -> list[EventHandler]:
    if on_event is None:
        return []
    check_function("on_event", on_event)
    return [on_event]


def _as_drain_error(cause: Exception, result: DrainResult) -> DrainError:
    if isinstance(cause, Failure):
        return DrainError(str(cause), code=cause.code, result=result)
    code: ErrorCode = "forbidden" if is_forbidden(cause) else "request_failed"
    if isinstance(cause, ApiError):
        return RefusedDrainError(cause, code=code, result=result)
    return DrainError(str(cause), code=code, result=result)

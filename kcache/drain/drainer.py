"""The class that programs use to drain nodes."""

from __future__ import annotations

import asyncio
import dataclasses
from collections import deque
from collections.abc import Callable, Iterable
from typing import Literal, Self

from kcache import ApiClient, ApiError, Error, UsageError
from kcache.drain.caches import SharedCaches
from kcache.drain.failures import is_forbidden
from kcache.drain.node_drain import NOT_STARTED, NodeDrain
from kcache.drain.nodes import check_node_name
from kcache.drain.options import Options
from kcache.drain.progress import EventHandler, Progress
from kcache.drain.reports import DrainError, DrainResult, ErrorCode, Failure, RefusedDrainError
from kcache.drain.requests import Requests
from kcache.drain.rights import MissingRights
from kcache.drain.rules import DrainRule, RuleFunction, check_rules
from kcache.drain.statistics import DrainStatistics, Recorder
from kcache.drain.workloads import Workloads
from kcache.objects.labels import parse_label_selector
from kcache.util.checks import check_count, check_function
from kcache.util.tasks import cancel, start

# Long enough for most pods to pull an image and pass their probes.
REPLACEMENT_TIMEOUT = 300.0


class Drainer:
    """Drains nodes, any number at once. All drainers of one client share caches and knowledge.

    The caches start with the first drain, and stop five minutes after the last or with the
    client. `async with` starts them at once, keeps them, and stops them at its end.

    Times are seconds.

    Args:
        timeout: How long the pods may take to leave, counted from the cordon. `math.inf` waits
            for ever. The first sync and the cordon get as long again, and at least 10 s.
        delete_when_stuck: At the timeout, or once the node is unhealthy or deleted, delete its
            pods with no grace period and past their budgets, then its VolumeAttachments.
        pod_selector: Drain only the pods that match this label selector.
        grace_period: In place of each pod's own. It also shortens that of a terminating pod.
        allow_empty_dir: Evict pods with emptyDir volumes, whose data is lost.
        allow_unmanaged: Evict pods that no controller will replace.
        skip_daemon_sets: Leave DaemonSet pods alone. If False, they stop the drain.
        skip_finished: Leave pods that have succeeded or failed alone.
        skip_terminating_after: Stop waiting for a pod this long after its grace period ended.
        dry_run: Change nothing, and report what could be evicted now. With `"server"`, the
            server is asked about each pod, and a refusal fails the drain.
        detach_timeout: How long after a pod's grace period its volumes may stay attached.
        reattach_timeout: How long to wait for them to attach elsewhere; 0 for not at all.
        unhealthy_after: How long NotReady or ReadonlyFilesystem must last to count as stuck.
        retry_interval: The longest pause between evictions of a pod that cannot go yet. If
            no webhook hears evictions, a drain tries one against a closed budget this often.
        rules: DrainRules, and functions that take a pod as a dict and return one or None.
            The first that matches a pod decides.
        disable_eviction: Delete pods, regardless of their budgets, instead of evicting them.
        check_daemon_sets: Look up pods' DaemonSets, and treat orphans as unmanaged.
        replacement_timeout: How long a drain waits for the node's workloads to be whole, before
            the cordon and again once the node is empty. It fails if they are not; 0 means not
            to wait. By default `drain` does not wait, and `drain_many` waits five minutes, or
            `timeout` if that is shorter.
        request_timeout: For each eviction or other request. The server gives up after 60 s.
        on_event: A plain or async function, given each DrainEvent of every drain.
        on_server_warning: Given the text of each warning that comes with a reply, such as an
            admission webhook's. By default they are logged.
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
        dry_run: bool | Literal["server"] = False,
        detach_timeout: float = 120,
        reattach_timeout: float = 90,
        unhealthy_after: float = 300,
        retry_interval: float = 300,
        rules: Iterable[DrainRule | RuleFunction] | RuleFunction = (),
        disable_eviction: bool = False,
        check_daemon_sets: bool = False,
        replacement_timeout: float | None = None,
        request_timeout: float = 65,
        on_event: EventHandler | None = None,
        on_server_warning: Callable[[str], object] | None = None,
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
            rules=check_rules(rules),
            disable_eviction=disable_eviction,
            check_daemon_sets=check_daemon_sets,
            replacement_timeout=replacement_timeout,
            request_timeout=request_timeout,
            on_server_warning=on_server_warning,
        )
        self._api = api
        self._requests = Requests(api, self._options)
        self._missing = MissingRights()
        self._recorder = Recorder()
        self._handlers = _handlers(on_event)
        self._held: list[SharedCaches] = []

    async def drain(self, node: str, *, on_event: EventHandler | None = None) -> DrainResult:
        """Cordon a node and remove its pods, or raise DrainError. The node stays cordoned.

        Safe to cancel, and to call again. `on_event` is called as well as the drainer's own.
        """
        check_node_name(node)
        return await self._drain(node, self._options, self._handlers + _handlers(on_event))

    async def drain_many(
        self, nodes: Iterable[str], *, max_concurrent: int = 1, max_failed: int | None = 0
    ) -> dict[str, DrainResult | DrainError]:
        """Drain nodes in the order given, a few at a time, and return what came of each.

        A node is cordoned only when its turn comes and its workloads are whole, and its turn ends
        when they are whole again. One that fails stays as it is. Once more than `max_failed` have
        failed, the rest are left alone; None sets no limit.
        """
        if isinstance(nodes, str):
            raise TypeError("nodes must be a list of names, not one string")
        names = list(dict.fromkeys(nodes))
        for name in names:
            check_node_name(name)
        check_count("max_concurrent", max_concurrent)
        if max_failed is not None:
            check_count("max_failed", max_failed, least=0)
        options = self._options
        if options.replacement_timeout is None:
            patience = min(REPLACEMENT_TIMEOUT, options.timeout)
            options = dataclasses.replace(options, replacement_timeout=patience)
        waiting, failed = deque(names), 0
        outcomes: dict[str, DrainResult | DrainError] = {}

        def may_begin() -> bool:
            return max_failed is None or failed <= max_failed

        async def work() -> None:
            nonlocal failed
            while waiting and may_begin():
                name = waiting.popleft()
                try:
                    outcomes[name] = await self._drain(name, options, self._handlers, may_begin)
                except DrainError as error:
                    outcomes[name] = error
                    failed += 1

        caches = SharedCaches.acquire(self._api, self._requests)  # Kept from node to node.
        workers = [start(work(), "drain nodes") for _ in names[:max_concurrent]]
        try:
            await asyncio.gather(*workers)
        finally:
            caches.release(linger=True)
            await cancel(*workers)
        for name in waiting:
            result = DrainResult(node=name, dry_run=bool(self._options.dry_run))
            outcomes[name] = DrainError(NOT_STARTED, code="not_started", result=result)
        return {name: outcomes[name] for name in names}

    async def find_nodes(self, *names: str, label_selector: str | None = None) -> list[str]:
        """The named nodes, or else those that match. Raises ApiError if a name is unknown."""
        if bool(names) == (label_selector is not None):
            raise ValueError("give either names of nodes or a label_selector")
        if label_selector is not None:
            # An unset variable often arrives as "", and must not select every node.
            if not parse_label_selector(label_selector).requirements:
                raise ValueError("the selector is empty, and would match every node")
            return await self._requests.list_node_names(label_selector)
        for name in names:
            check_node_name(name)
            await self._requests.read_node(name)
        return list(dict.fromkeys(names))

    def statistics(self) -> DrainStatistics:
        """A frozen snapshot. It may be taken from any thread."""
        return self._recorder.snapshot()

    async def cordon(self, node: str) -> bool:
        """Mark a node unschedulable. Whether that changed it, or in a dry run would have."""
        return await self._set_cordon(node, True)

    async def uncordon(self, node: str) -> bool:
        """The reverse of `cordon`. A drain of that node that is under way then fails."""
        return await self._set_cordon(node, False)

    async def __aenter__(self) -> Self:
        self._held.append(caches := SharedCaches.acquire(self._api, self._requests))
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

    async def _drain(
        self,
        node: str,
        options: Options,
        handlers: list[EventHandler],
        may_begin: Callable[[], bool] = lambda: True,
    ) -> DrainResult:
        caches = SharedCaches.acquire(self._api, self._requests)
        progress = Progress(node, handlers, caches)
        recorder = Recorder() if options.dry_run else self._recorder
        try:
            with recorder.recording(node) as record:
                requests = Requests(self._api, options)
                workloads = Workloads(self._api, requests, self._missing)
                drain = NodeDrain(
                    node, requests, caches, options, progress, record, self._missing, workloads
                )
                try:
                    result = await drain.drain(may_begin)
                except UsageError:
                    raise
                except (Failure, Error) as cause:
                    error = _as_drain_error(cause, drain.result())
                    record.result = error.code
                    raise error from (None if isinstance(cause, Failure) else cause)
                record.result = "drained"
        except DrainError as error:
            if error.code != "not_started":
                progress.emit("failed", str(error).partition("\n")[0])
            await progress.flush()
            raise
        else:
            progress.emit("drained", "dry run finished" if result.dry_run else "drained")
            await progress.flush()
            return result
        finally:
            caches.release(linger=True)
            await progress.close()

    async def _set_cordon(self, name: str, cordoned: bool) -> bool:
        check_node_name(name)
        node = await self._requests.read_node(name)
        differs = node.cordoned != cordoned
        if differs and self._options.dry_run is not True:
            await self._requests.set_cordon(name, node)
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

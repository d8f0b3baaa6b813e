"""The clusters that a program works with, as they come and go."""

from __future__ import annotations

import asyncio
import inspect
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar, Unpack

from kubernetes_asyncio.client import Configuration

from kcache import ApiClient, Statistics, UsageError, load_configuration
from kcache.config.kubeconfig import kubeconfig_contexts
from kcache.controller.watches import ClusterWork, Scope
from kcache.fleet.answers import Answers, ClusterUnavailableError
from kcache.fleet.informer import SYNC_TIMEOUT, FleetInformer
from kcache.fleet.member import Member
from kcache.fleet.membership import Membership
from kcache.util.checks import check_function, check_seconds, check_text
from kcache.util.log import get_logger

T = TypeVar("T")

_log = get_logger(__name__)


class Fleet(Mapping[str, ApiClient]):
    """Clients by cluster name, each with its own credentials, caches, discovery and throttle.

    Other options are given to every cluster's `kcache.ApiClient`.

    Args:
        probe_period: The seconds from one health check of a cluster to the next.
        probe_timeout: How long one may take.
    """

    def __init__(
        self, *, probe_period: float = 5, probe_timeout: float = 5, **options: Any
    ) -> None:
        check_seconds("probe_period", probe_period)
        check_seconds("probe_timeout", probe_timeout)
        inspect.signature(ApiClient).bind(None, **options)
        self._probing = probe_period, probe_timeout
        self._options = options
        self._membership = Membership()

    # Compared by identity, unlike other mappings, so that a fleet can be a dict's key.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __getitem__(self, cluster: str) -> ApiClient:
        return self._members[cluster].api

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __repr__(self) -> str:
        return f"<kcache.fleet.Fleet of {list(self)}>"

    @property
    def unhealthy(self) -> Mapping[str, str]:
        """The clusters whose last two health checks failed, and why."""
        return {name: why for name, member in self._members.items() if (why := member.problem)}

    def statistics(self) -> Mapping[str, Statistics]:
        """A frozen snapshot of each cluster's client, which may be taken from any thread."""
        return {name: member.api.statistics() for name, member in self._members.items()}

    async def join(self, name: str, configuration: Configuration, **options: Any) -> ApiClient:
        """Add a cluster, without waiting to hear from it. `options` override the fleet's."""
        check_text("a cluster's name", name)
        if not isinstance(configuration, Configuration):
            # None would mean the default configuration, and so some other cluster.
            kind = type(configuration).__name__
            raise TypeError(f"cluster {name!r} needs a Configuration, not a {kind}")
        while leaving := self._membership.leaving.get(name):
            await asyncio.wait([leaving])
        self._check_open()
        if name in self._members:
            raise UsageError(f"the fleet already has a cluster named {name!r}; let it leave first")
        api = ApiClient(configuration, **self._options | options)
        self._membership.add(Member(name, api, self._membership.changed, *self._probing))
        return api

    async def join_contexts(
        self,
        kubeconfig: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        *,
        contexts: Iterable[str] | None = None,
        **options: Any,
    ) -> Answers[ApiClient]:
        """Join a kubeconfig's contexts, or those named, under their own names.

        Each joins as soon as it has loaded. Names that the fleet already has are left as they are.
        """
        self._check_open()
        if isinstance(contexts, str):
            raise TypeError(f"contexts must be a list of names, such as [{contexts!r}]")
        inspect.signature(ApiClient).bind(None, **options)
        if contexts is None:
            contexts = await asyncio.to_thread(kubeconfig_contexts, kubeconfig)

        async def join(name: str) -> ApiClient:
            if name in self:
                return self[name]
            configuration = await load_configuration(kubeconfig, context=name)
            return await self.join(name, configuration, **options)

        joined = await _collect(dict.fromkeys(contexts), join, {})
        for name, error in joined.missing.items():
            _log.warning("a context cannot join the fleet", cluster=name, error=str(error))
        return joined

    async def leave(self, name: str) -> None:
        """Stop all work on a cluster, and close its client. Nothing in the cluster is changed."""
        if name not in self._members and name not in self._membership.leaving:
            raise UsageError(f"the fleet has no cluster named {name!r}, only {list(self)}")
        await asyncio.shield(self._membership.leaving.get(name) or self._membership.remove(name))

    async def gather(
        self, function: Callable[[str, ApiClient], Awaitable[T]], *, timeout: float = 10
    ) -> Answers[T]:
        """Await `function(name, api)` for all healthy clusters at once, for up to `timeout`."""
        self._check_open()
        check_function("function", function)
        check_seconds("timeout", timeout)
        members = self._members

        async def ask(name: str) -> T:
            limit = asyncio.timeout(timeout)
            try:
                async with limit:
                    return await function(name, members[name].api)
            except TimeoutError:
                if not limit.expired():
                    raise
            raise ClusterUnavailableError(f"cluster {name} did not answer in {timeout:g} s")

        missing: dict[str, Exception] = {
            name: ClusterUnavailableError(f"cluster {name} is unhealthy: {why}")
            for name, why in self.unhealthy.items()
        }
        return await _collect([name for name in members if name not in missing], ask, missing)

    async def run_per_cluster(self, work: ClusterWork) -> None:
        """Await `work(name, api)` for each cluster, present and future, until the fleet closes.

        A cluster's work is cancelled when it leaves. An error is logged, and ends only that work.
        """
        check_function("work", work)
        await self._membership.run_per_cluster(work)

    def informer(self, resource: str | type, **scope: Unpack[Scope]) -> FleetInformer[Any]:
        """Watch a resource in every cluster, present and future. Options as for one cluster."""
        self._check_open()
        return FleetInformer(self._membership, resource, scope)

    async def lister(
        self, resource: str | type, *, timeout: float = SYNC_TIMEOUT, **scope: Unpack[Scope]
    ) -> FleetInformer[Any]:
        """An `informer`, once each cluster has synced or failed, or `timeout` has passed."""
        informer = self.informer(resource, **scope)
        try:
            await informer.wait_synced(timeout)
        except BaseException:
            await informer.close()
            raise
        return informer

    async def close(self) -> None:
        """Let every cluster leave. Safe to call again."""
        await self._membership.close()

    async def __aenter__(self) -> Self:
        self._check_open()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    @property
    def _members(self) -> Mapping[str, Member]:
        return self._membership.members

    def _check_open(self) -> None:
        if self._membership.closed:
            raise UsageError("this fleet is closed")


async def _collect(
    names: Iterable[str], ask: Callable[[str], Awaitable[T]], missing: dict[str, Exception]
) -> Answers[T]:
    outcomes: dict[str, T] = {}

    async def note(name: str) -> None:
        missing[name] = ClusterUnavailableError(f"the call for cluster {name} was cancelled")
        try:
            outcomes[name] = await ask(name)
            del missing[name]
        except Exception as error:
            missing[name] = error

    async with asyncio.TaskGroup() as group:
        for name in names:
            group.create_task(note(name), name=f"kcache cluster {name} call")
    return Answers(outcomes, missing)

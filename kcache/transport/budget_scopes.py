"""Which of a client's write budgets cover a write. Budgets name resources as users spell them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable

from kcache.errors import Error
from kcache.objects.resources import DEFINING_GROUPS, Resource, stored_as
from kcache.transport.budgets import WriteBudget, WriteBudgetError
from kcache.transport.messages import Request
from kcache.transport.quotas import Quota
from kcache.util.runtime import Runtime

Resolve = Callable[[str | type], Awaitable[Resource]]


class Scope:
    """The writes that one budget covers."""

    def __init__(self, budget: WriteBudget | Quota) -> None:
        self.budget = budget
        self.queued = 0
        """How many of them wait now."""
        self._stored_as: tuple[str, str] | None = None

    @property
    def is_resolved(self) -> bool:
        return self.budget.resource is None or self._stored_as is not None

    async def resolve(self, resolve: Resolve | None) -> None:
        if self.budget.resource is None or self.is_resolved:
            return
        if resolve is None:
            raise WriteBudgetError("there is no discovery to find its resource")
        resource = await resolve(self.budget.resource)
        if self.budget.namespace and not resource.namespaced:
            raise WriteBudgetError(f"{resource} are not in any namespace")
        self._stored_as = stored_as(resource.group, resource.plural)

    def covers(self, request: Request) -> bool:
        budget, target = self.budget, request.target
        if target is None:
            return budget.resource is None and budget.namespace is None
        if budget.namespace not in (None, target.namespace):
            return False
        if isinstance(budget, Quota) and not request.may_create:
            return False
        if budget.resource is None:
            # A renewal that waited behind a batch of writes would lose its lease.
            return not request.is_lease
        return self._stored_as == stored_as(target.group, target.plural)


class Scopes:
    """The scopes of all budgets. The first write resolves their names, and others wait for it."""

    def __init__(
        self, budgets: Iterable[WriteBudget | Quota], resolve: Resolve | None, runtime: Runtime
    ) -> None:
        self.all = [Scope(budget) for budget in budgets]
        self._resolve = resolve
        self._runtime = runtime
        self._attempt_ended = runtime.signal()
        self._is_resolving = False
        self._attempts_ended = 0
        self._waiting = 0
        self._failure: Error | None = None

    async def covering(self, request: Request) -> tuple[Scope, ...]:
        """The budgets that a write must pass. Raises while one names no known resource."""
        try:
            await self._wait_until_resolved()
        except Error:
            # The program must keep its lease, and may be about to install the missing resource.
            target = request.target
            if not (request.is_lease or (target and target.group in DEFINING_GROUPS)):
                raise
        return tuple(scope for scope in self.all if scope.covers(request))

    async def _wait_until_resolved(self) -> None:
        earlier_failure = self._failure
        if self._waiting and not self._is_resolving:
            # Earlier writes have been woken but have not run yet, and must not be overtaken.
            await self._wait(self._runtime.sleep(0))
        while not all(scope.is_resolved for scope in self.all):
            if self._failure is not None and self._failure is not earlier_failure:
                raise self._failure.copy()
            if self._is_resolving:
                await self._wait(self._end_of_attempt())
            else:
                await self._resolve_all()

    async def _end_of_attempt(self) -> None:
        ended = self._attempts_ended
        await self._attempt_ended.until(lambda: self._attempts_ended > ended)

    async def _wait(self, waiting: Awaitable[object]) -> None:
        self._waiting += 1
        try:
            await waiting
        finally:
            self._waiting -= 1

    async def _resolve_all(self) -> None:
        failure, self._is_resolving = None, True
        try:
            for scope in self.all:
                try:
                    await scope.resolve(self._resolve)
                except Error as error:  # The other budgets must still hold for the writes that go.
                    failure = failure or _not_applicable(scope, error)
            self._failure = failure
        finally:
            self._is_resolving = False
            self._attempts_ended += 1
            self._attempt_ended.notify()


def _not_applicable(scope: Scope, error: Error) -> Error:
    message = f"the write was not sent: cannot apply {scope.budget}: {error}"
    # Never a 404, which callers of a delete take for success.
    if isinstance(error, LookupError) or getattr(error, "status", None) == 404:
        return WriteBudgetError(message)
    twin = error.copy()
    twin.args = (message,)
    return twin

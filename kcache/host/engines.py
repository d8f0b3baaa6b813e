"""The engines of `install`: one for each server and user, for all libraries, threads and loops.

The first identity that comes to an endpoint gets an engine without a question. Later ones are
compared with it by a review, but only when that could save requests. Until then, and whenever there
is doubt, their calls go through an engine that has no cache.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Mapping

from cachetools import LRUCache

from kcache.engine.engine import Engine
from kcache.engine.options import Options
from kcache.engine.other_writers import OtherWriters
from kcache.engine.statistics import Statistics
from kcache.errors import (
    AmbiguousResourceError,
    UnknownResourceError,
)
from kcache.host.connections import Connections
from kcache.host.exporter import export
from kcache.host.totals import add_up, ended
from kcache.host.users import MOST_IDENTITIES, REVIEW_TIMEOUT, Reviewer, User
from kcache.processes.board import Board
from kcache.transport.backend import Failure, Sender
from kcache.transport.identity import Endpoint, Identity, is_harmless
from kcache.transport.messages import Request, Response
from kcache.util import clock
from kcache.util.stderr import complain
from kcache.util.tasks import Tasks, clean_up, wait

# Each has watches of its own. A gateway that acts for more users leaves the others uncached.
_MOST_USERS = 16
# A script that makes fewer reads with further credentials is spared the reviews.
_READS_BEFORE_REVIEWS = 6
_IDLE_SECONDS = 600.0
_SECONDS_BETWEEN_SWEEPS = 60.0
_NAME_CHECK_SECONDS = 5.0


class _Tenant(Reviewer):
    """An engine, and its backend, which acts with the newest identity known to be its user's.

    It has only what clients have presented, and so never runs their refresh hooks or plugins.
    """

    def __init__(
        self, identities: User, first: Request, options: Options, others: OtherWriters, board: Board
    ) -> None:
        super().__init__()
        self.identities = identities
        self.last_call = clock.now()
        agent = first.header("User-Agent")
        self._headers = {"User-Agent": agent} if agent else {}
        self._connections = Connections(avoids_hooks=True)
        self.engine = Engine(self, None, Tasks(), options, others=others, board=board)

    @property
    def endpoint(self) -> Endpoint:
        return self.identities.newest.endpoint

    @property
    def default_headers(self) -> Mapping[str, str]:
        return self._headers

    @property
    def is_spent(self) -> bool:
        """Whether nobody calls any more, and it has no cache that can be kept up."""
        unused = clock.now() > self.last_call + _IDLE_SECONDS
        return unused and (self.engine.idle or not self.identities.has_any)

    async def send(self, request: Request) -> Response:
        response = await self.send_as(request, identity := self.identities.newest)
        if response.status == 401:
            self.identities.distrust(identity)
        return response

    async def send_as(self, request: Request, identity: Identity) -> Response:
        return await self._connections.send(request, identity)

    async def renew(self, rejected: Response) -> bool:
        return self.identities.has_any

    def classify(self, error: Exception) -> Failure | None:
        return self._connections.classify(error)

    async def close(self) -> None:
        await self._connections.close()


class _Server:
    """The tenants of one address and client certificate, whose versions can be compared."""

    def __init__(self, options: Options, board: Board, has_room: Callable[[], bool]) -> None:
        self._options = options
        self._board = board
        self._has_room = has_room
        self._others = OtherWriters()
        self._tenants: dict[User, _Tenant] = {}
        self._uncached: _Tenant | None = None
        self._strangers: LRUCache[Identity, bool] = LRUCache(MOST_IDENTITIES)
        self._reads_by_strangers = 0

    @property
    def tenants(self) -> list[_Tenant]:
        return [*self._tenants.values(), *filter(None, [self._uncached])]

    @property
    def users(self) -> int:
        return len(self._tenants)

    async def tenant_for(self, request: Request, identity: Identity) -> _Tenant:
        """Whose engine takes a call. If it may not be cached, `request.uncached` says why."""
        tenant = None
        if identity.is_anonymous:
            request.uncached = request.uncached or "credentials"
        # With any other header than Authorization, the engine will give that as the reason.
        elif request.uncached != "hooks" and all(map(is_harmless, map(str.lower, request.headers))):
            tenant = self._holder(identity) or await self._meet(request, identity)
            request.uncached = request.uncached or (None if tenant else "credentials")
        if tenant is None:
            tenant = self._without_cache(request, identity)
        elif identity.headers and not (tenant.identities.is_reviewed or tenant.engine.idle):
            tenant.review(tenant.identities)
        tenant.last_call = clock.now()
        return tenant

    def remove_spent(self) -> list[_Tenant]:
        spent = [tenant for tenant in self.tenants if tenant.is_spent]
        self._tenants = {user: each for user, each in self._tenants.items() if each not in spent}
        if self._uncached in spent:
            self._uncached = None
        return spent

    def _holder(self, identity: Identity) -> _Tenant | None:
        return next((each for user, each in self._tenants.items() if user.trusts(identity)), None)

    async def _meet(self, request: Request, identity: Identity) -> _Tenant | None:
        """Count a call with an unknown identity, and review that if it is likely to pay."""
        similar = [each for user, each in self._tenants.items() if user.could_be(identity)]
        if not similar:
            return self._add(User(identity), request)
        if not request.is_read or (target := request.target) is None:
            return None
        self._reads_by_strangers += 1
        keeps_reading = (
            identity in self._strangers and self._reads_by_strangers > _READS_BEFORE_REVIEWS
        )
        self._strangers[identity] = True
        may_pay = keeps_reading or any(tenant.engine.caches(target) for tenant in similar)
        if may_pay and (self._options.explicit or similar[0].engine.ledger.for_new_caches > 0):
            admitting = similar[0].once(
                identity, lambda: self._admit(request, identity, similar[0])
            )
            await wait(admitting, min(REVIEW_TIMEOUT, request.timeouts.until_reply / 2))
        return self._holder(identity)

    async def _admit(self, request: Request, identity: Identity, reviewer: _Tenant) -> None:
        """Give an identity to the user that has its subject, or else to a new one."""
        newcomer = User(identity)
        if (user := await reviewer.find(newcomer, self._tenants)) is not None:
            user.trust(identity)
        elif newcomer.is_reviewed:
            self._add(newcomer, request)

    def _add(self, user: User, first: Request) -> _Tenant | None:
        if not self._has_room():
            return None
        tenant = self._tenants[user] = _Tenant(
            user, first, self._options, self._others, self._board
        )
        return tenant

    def _without_cache(self, request: Request, identity: Identity) -> _Tenant:
        """The tenant of everyone else. It records their writes, for the caches of the others."""
        if self._uncached is None:
            options = dataclasses.replace(self._options, cache=None)
            self._uncached = _Tenant(User(identity), request, options, self._others, self._board)
        elif self._uncached.identities.could_be(identity):
            self._uncached.identities.trust(identity)  # Write budgets need discovery.
        return self._uncached


class Engines:
    """All engines of one installation in one process. It lives on the host's loop."""

    def __init__(self, options: Options, metrics: tuple[str, int] | None) -> None:
        self._options = options
        self._board = Board("shadow" if options.shadow else "auto" if options.auto else "named")
        self._tasks = Tasks()
        if metrics is not None:
            self._tasks.spawn(export(metrics), "export metrics")
        self._servers: dict[tuple[Hashable, ...], _Server] = {}
        self._retiring: list[_Tenant] = []
        self._retired: list[Statistics] = []
        self._next_sweep = clock.now() + _SECONDS_BETWEEN_SWEEPS
        self._unchecked_names = [*(each.resource for each in options.explicit), *options.excluded]

    async def handle(self, request: Request, identity: Identity, sender: Sender) -> Response:
        """Give a call to the engine of its user."""
        self._tasks.check_usable()
        if clock.now() > self._next_sweep:
            self._sweep()
        tenant = await self._server_at(identity.endpoint).tenant_for(request, identity)
        if self._unchecked_names and not tenant.engine.idle:
            await self._check_names(tenant.engine)
        response = await tenant.engine.handle_or_send(request, sender)
        if response.status == 401 and not request.is_relayed:
            tenant.identities.distrust(identity)
        return response

    def statistics(self) -> Statistics:
        """Unlike all else, this may be called from any thread."""
        return add_up([*self._retired, *(each.engine.statistics() for each in self._tenants)])

    async def close(self) -> None:
        engines = [tenant.engine for tenant in [*self._tenants, *self._retiring]]
        with contextlib.closing(self._board):
            await clean_up(self._tasks.close, *(engine.close for engine in engines))

    @property
    def _tenants(self) -> list[_Tenant]:
        return [tenant for server in list(self._servers.values()) for tenant in server.tenants]

    def _server_at(self, endpoint: Endpoint) -> _Server:
        address = endpoint.host, endpoint.tls_server_name, endpoint.proxy
        key = address, endpoint.tls.certificate, endpoint.tls.context

        def has_room() -> bool:
            servers = (server for at, server in self._servers.items() if at[0] == address)
            return sum(server.users for server in servers) < _MOST_USERS

        if key not in self._servers:
            self._servers[key] = _Server(self._options, self._board, has_room)
        return self._servers[key]

    async def _check_names(self, engine: Engine) -> None:
        """Nothing else would tell whoever set KCACHE that a name is misspelt."""
        names, self._unchecked_names = self._unchecked_names, []

        async def check() -> None:
            problems = []
            for name in names:
                try:
                    await engine.discovery.resolve(name)
                except (UnknownResourceError, AmbiguousResourceError) as error:
                    problems.append(f"{name!r} ({error})")
            if problems:
                told = ", ".join(problems)
                complain(f"not caching {told}; check KCACHE, or install(cache=...)")

        await wait(engine.tasks.spawn(check(), "check names"), _NAME_CHECK_SECONDS)

    def _sweep(self) -> None:
        self._next_sweep = clock.now() + _SECONDS_BETWEEN_SWEEPS
        spent = [tenant for server in self._servers.values() for tenant in server.remove_spent()]
        self._servers = {key: each for key, each in self._servers.items() if each.tenants}
        for tenant in spent:
            self._retired = [add_up([*self._retired, ended(tenant.engine.statistics())])]
            self._retiring.append(tenant)
            self._tasks.spawn(self._retire(tenant), "close an unused engine")

    async def _retire(self, tenant: _Tenant) -> None:
        await tenant.engine.close()
        self._retiring.remove(tenant)

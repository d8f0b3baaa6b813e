"""Decides whose caches, if anyone's, may answer a client.

The first credentials that come over some kind of connection get an engine without a question.
Later ones are compared with them by a SelfSubjectReview, but only when that could save requests.
Until then, and whenever there is doubt, their calls go through an engine that has no cache.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from cachetools import LRUCache

from kcache.adapters.install import reviews
from kcache.adapters.install.backends import CallBackend, Credentials, OwnBackend
from kcache.adapters.install.contract import StockBackend
from kcache.consistency import Observations
from kcache.engine.engine import Engine
from kcache.engine.options import Options
from kcache.objects.paths import Target
from kcache.transport.messages import Request
from kcache.util import clock
from kcache.util.runtime import Runtime, Task

# Each has watches of its own. A gateway that acts for more users leaves the others uncached.
_MOST_USERS = 16
_MOST_STRANGERS = 4096
# A script that makes fewer reads with further credentials is spared the reviews.
_READS_BEFORE_REVIEWS = 6
_SECONDS_BETWEEN_REVIEWS = 60.0
_IDLE_SECONDS = 600.0


@dataclass(slots=True, eq=False)
class _Review:
    """The latest review of some credentials. Concurrent callers wait for the same one."""

    task: Task[None] | None = None
    started: float = -math.inf

    @property
    def is_due(self) -> bool:
        return clock.now() > self.started + _SECONDS_BETWEEN_REVIEWS


class User:
    """One identity on one kind of connection, and the engine that acts for it."""

    def __init__(self, engine: Engine, backend: OwnBackend, connection: Hashable) -> None:
        self.engine = engine
        self.backend = backend
        self.connection = connection
        self.subject: reviews.Subject | None = None
        self.reviewed = False
        """Whether the server has answered, if only to say that it does not tell."""
        self.review = _Review()
        self.last_call = clock.now()

    @property
    def is_spent(self) -> bool:
        """Whether nobody calls any more, and it has no cache that can be kept up."""
        unused = clock.now() > self.last_call + _IDLE_SECONDS
        return unused and (self.engine.idle or not self.backend.has_credentials)

    def caches(self, target: Target) -> bool:
        name = f"{target.plural}.{target.group}".removesuffix(".")
        return not self.engine.idle and any(
            informer.resource == name for informer in self.engine.statistics().informers
        )


class Users:
    """The engines of one server, for one library in one event loop or in all threads."""

    def __init__(
        self,
        options: Options,
        observations: Observations,
        runtime: Runtime,
        new_runtime: Callable[[], Runtime],
    ) -> None:
        self._options = options
        self._observations = observations
        self._runtime = runtime
        self._new_runtime = new_runtime
        self._users: list[User] = []
        self._uncached: User | None = None
        self._strangers: LRUCache[Hashable, _Review] = LRUCache(_MOST_STRANGERS)
        self._reads_by_strangers = 0

    @property
    def all(self) -> list[User]:
        return [*self._users, *filter(None, [self._uncached])]

    async def identify(
        self, request: Request, client: StockBackend, credentials: Credentials
    ) -> User | None:
        """The user whose caches may answer this call."""
        if not (credentials or client.has_certificate) or _claims_another_identity(request):
            return None
        connection = client.connection_key
        user = self._holder(connection, credentials)
        if user is None and not any(each.connection == connection for each in self._users):
            user = self._add(client, credentials)
        elif user is None and (task := self._consider_stranger(request, client, credentials)):
            await self._runtime.wait(task, min(reviews.TIMEOUT, request.timeouts.until_reply))
            user = self._holder(connection, credentials)
        if user is not None:
            user.last_call = clock.now()
            if credentials and not user.reviewed and not user.engine.idle:
                # Now, for once this token has expired, nothing can show whose the caches are.
                self._review_user(user)
        return user

    def uncached(self, client: StockBackend, credentials: Credentials) -> Engine:
        """The engine for everyone else. It records their writes, for the caches of the others."""
        if self._uncached is None:
            options = dataclasses.replace(self._options, cache=None)
            self._uncached = self._new_user(client, credentials, options)
        elif credentials and client.connection_key == self._uncached.connection:
            self._uncached.backend.trust(credentials)  # Write budgets need discovery.
        self._uncached.last_call = clock.now()
        return self._uncached.engine

    def remove_spent(self) -> list[User]:
        spent = [user for user in self.all if user.is_spent]
        self._users = [user for user in self._users if user not in spent]
        if self._uncached in spent:
            self._uncached = None
        return spent

    def _holder(self, connection: Hashable, credentials: Credentials) -> User | None:
        for user in self._users:
            if user.connection == connection and user.backend.trusts(credentials):
                return user
        return None

    def _add(self, client: StockBackend, credentials: Credentials) -> User | None:
        if len(self._users) >= _MOST_USERS:
            return None
        self._users.append(self._new_user(client, credentials, self._options))
        return self._users[-1]

    def _new_user(self, client: StockBackend, credentials: Credentials, options: Options) -> User:
        backend = OwnBackend(client.detach(), credentials)
        runtime = self._new_runtime()
        engine = Engine(backend, client.codec, runtime, options, observations=self._observations)
        return User(engine, backend, client.connection_key)

    def _consider_stranger(
        self, request: Request, client: StockBackend, credentials: Credentials
    ) -> Task[None] | None:
        """Count a read with unknown credentials, and review them if that is likely to pay."""
        if not request.is_read or (target := request.target) is None:
            return None
        key = client.connection_key, credentials
        has_read_before = key in self._strangers
        review = self._strangers.setdefault(key, _Review())
        self._reads_by_strangers += 1
        keeps_reading = has_read_before and self._reads_by_strangers > _READS_BEFORE_REVIEWS
        if review.is_due and (keeps_reading or any(user.caches(target) for user in self._users)):
            review.started = clock.now()
            review.task = self._runtime.spawn(self._admit(client, credentials), "review a client")
        return review.task

    async def _admit(self, client: StockBackend, credentials: Credentials) -> None:
        """Give credentials to the user that has their subject, or else to a new one."""
        engine = self.uncached(client, credentials)
        subject = await reviews.review(engine, CallBackend(client, credentials))
        if subject is not None:
            for user in [user for user in self._users if user.connection == client.connection_key]:
                if not user.reviewed and (task := self._review_user(user)):
                    await self._runtime.wait(task)
            # Looked up after the waits: another client of this subject may have come meanwhile.
            for user in self._users:
                if user.connection == client.connection_key and user.subject == subject:
                    user.backend.trust(credentials)
                    return
        if added := self._add(client, credentials):
            added.subject, added.reviewed = subject, True

    def _review_user(self, user: User) -> Task[None] | None:
        async def ask() -> None:
            user.subject = await reviews.review(user.engine, user.backend)
            user.reviewed = True

        if user.review.is_due and user.backend.has_credentials:
            user.review = _Review(self._runtime.spawn(ask(), "review a user"), clock.now())
        return user.review.task


def _claims_another_identity(request: Request) -> bool:
    return not request.own_credentials or any(
        name.lower().startswith(("impersonate-", "cookie", "authorization"))
        for name in request.headers
    )

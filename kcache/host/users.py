"""Which identities are one user's. Only the server can say, with a SelfSubjectReview."""

from __future__ import annotations

import asyncio
import json
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterable

from cachetools import TTLCache

from kcache.engine.engine import Engine
from kcache.errors import UsageError
from kcache.objects.paths import parse_path
from kcache.transport.backend import Backend, Sender
from kcache.transport.identity import Identity, is_harmless
from kcache.transport.messages import Request, Response
from kcache.transport.timeouts import Timeouts
from kcache.util import clock
from kcache.util.tasks import wait

Subject = str
"""All that authorization may depend on. Identities with equal subjects have equal rights."""

REVIEW_TIMEOUT = 10.0
_REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
# It names the token, not the user, and so differs for each token of one service account.
_CREDENTIAL_ID = "authentication.kubernetes.io/credential-id"
# The same question about an identity is not asked again for this long.
_SECONDS_BETWEEN_REVIEWS = 60.0
# A hit cannot show that a token has expired, so a superseded one is trusted only this long.
_TRUST_SECONDS = 300.0
MOST_IDENTITIES = 4096


class User:
    """The identities that are known to be one user's: its tokens, as they rotate."""

    def __init__(self, identity: Identity) -> None:
        self.newest = identity
        self.subject: Subject | None = None
        self.is_reviewed = False
        """Whether the server has answered, if only to say that it does not tell."""
        self._trusted_until = {identity: clock.now() + _TRUST_SECONDS}

    @property
    def has_any(self) -> bool:
        """False once the server has rejected them all."""
        return bool(self._trusted_until)

    def trusts(self, identity: Identity) -> bool:
        until = self._trusted_until.get(identity)
        # The newest needs no time limit, since the engine's own watches put it to the test.
        return until is not None and (identity == self.newest or clock.now() < until)

    def could_be(self, identity: Identity) -> bool:
        """Only a token may differ: another certificate may lead to another cluster."""
        return identity.with_authorization(self.newest.authorization) == self.newest

    def trust(self, identity: Identity) -> None:
        self._trusted_until[identity] = clock.now() + _TRUST_SECONDS
        if len(self._trusted_until) > MOST_IDENTITIES:
            del self._trusted_until[next(iter(self._trusted_until))]
        self.newest = next(reversed(self._trusted_until))

    def distrust(self, identity: Identity) -> None:
        self._trusted_until.pop(identity, None)
        # With none left it keeps the last: an anonymous request would be refused for good.
        self.newest = next(reversed(self._trusted_until), self.newest)


class Reviewer(Backend):
    """A backend that can send as any identity, and so can ask the server whose one is."""

    engine: Engine
    """The engine that this is the backend of. Its maker sets it."""

    def __init__(self) -> None:
        self._asked: TTLCache[Hashable, asyncio.Task[None]] = TTLCache(
            MOST_IDENTITIES, _SECONDS_BETWEEN_REVIEWS, timer=lambda: clock.now()
        )

    @abstractmethod
    async def send_as(self, request: Request, identity: Identity) -> Response: ...

    def once(self, key: Hashable, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        """Start some work, unless that of this key was started within the last minute."""

        async def run() -> None:
            await work()

        if (task := self._asked.get(key)) is None:
            task = self._asked[key] = self.engine.tasks.spawn(run(), "review credentials")
        return task

    def review(self, user: User) -> asyncio.Task[None]:
        """Learn a user's subject. Once its token has expired, nothing can show whose it was."""

        async def ask() -> None:
            if user.has_any and not user.is_reviewed:
                user.subject, user.is_reviewed = await self._subject_of(user.newest), True

        return self.once(user, ask)

    async def find(self, newcomer: User, users: Iterable[User]) -> User | None:
        """Which of the users the server says that a newcomer is. `users` may grow meanwhile."""
        await wait(self.review(newcomer))
        if newcomer.subject is None:
            return None
        for user in [user for user in users if user.could_be(newcomer.newest)]:
            await wait(self.review(user))
        same = (user for user in users if user.subject == newcomer.subject)
        return next((user for user in same if user.could_be(newcomer.newest)), None)

    async def _subject_of(self, identity: Identity) -> Subject | None:
        """None if this server never tells. Raises if it might later, or rejects the identity."""
        request = Request(
            method="POST",
            url=identity.endpoint.host + _REVIEWS,
            target=parse_path(_REVIEWS),
            headers={**self.default_headers, "Accept": "application/json"},
            body={"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"},
            timeouts=Timeouts(REVIEW_TIMEOUT),
            throttled=False,
            retries=0,
        )
        transport = self.engine.transport
        response = await transport.send(transport.metered(request), _As(self, identity))
        if response.status in (403, 404, 405):
            return None
        if not response.ok:
            raise response.refusal("review credentials")
        user = json.loads(response.body or b"")["status"]["userInfo"]
        extra = {k: v for k, v in user.get("extra", {}).items() if k != _CREDENTIAL_ID}
        subject = [user["username"], user.get("uid"), sorted(user.get("groups", ())), extra]
        return json.dumps(subject, sort_keys=True)


class _As(Sender):
    """Sends as one identity."""

    def __init__(self, backend: Reviewer, identity: Identity) -> None:
        self._backend = backend
        self._identity = identity

    async def send(self, request: Request) -> Response:
        return await self._backend.send_as(request, self._identity)


class ClientBackend(Reviewer):
    """The backend of a kcache client, whose user is whoever its `Configuration` now stands for.

    When that gives a new token of the same user, the caches stay. For any other change, the engine
    turns to a new user, and its caches list again before they answer.
    """

    def __init__(self) -> None:
        super().__init__()
        self._user: User | None = None
        self._turns = 0
        self._sent_as: Identity | None = None

    @abstractmethod
    async def identify(self) -> Identity:
        """What the client would put on the wire now. It runs the refresh hook."""

    @property
    @abstractmethod
    def may_rotate(self) -> bool:
        """Whether the token is renewed by a hook, a plugin or a file."""

    @property
    def user(self) -> Hashable:
        return self.host, self._turns

    async def send(self, request: Request) -> Response:
        identity = await self.identify()
        if not request.url.startswith(f"{identity.endpoint.host}/"):
            # The credentials are now another server's, and must not be shown to this one.
            raise UsageError(f"{request} was not sent: the client has turned to another server")
        user = await self._follow(identity)
        if request.is_watch and identity.authorization and self.may_rotate:
            self.review(user)
        response = await self.send_as(request, identity)
        if response.status == 401:
            self._sent_as = identity
        return response

    async def renew(self, rejected: Response) -> bool:
        return await self.identify() != self._sent_as

    async def admit(self, request: Request, identity: Identity) -> None:
        """Keep a call of the program's from the caches, unless it is made as their user."""
        is_plain = all(is_harmless(name.lower()) for name in request.headers)
        if request.uncached or not (request.is_read and is_plain) or self._is_users(identity):
            return
        if self.engine.idle:  # With no cache to keep, there is no need to ask who it is.
            self._turn_to(User(identity))
            return
        checking = self.once(identity, self._check_configuration)
        await wait(checking, min(REVIEW_TIMEOUT, request.timeouts.until_reply / 2))
        if not self._is_users(identity):
            request.uncached = "credentials"

    def _is_users(self, identity: Identity) -> bool:
        return self._user is not None and self._user.trusts(identity)

    async def _check_configuration(self) -> None:
        await self._follow(await self.identify())

    async def _follow(self, identity: Identity) -> User:
        if (user := self._user) is not None and user.trusts(identity):
            return user
        newcomer = User(identity)
        if user is not None and user.could_be(identity) and not self.engine.idle:
            await wait(self.once((user, identity), lambda: self._merge(newcomer, user)))
        if self._user is not None and self._user.trusts(identity):
            return self._user
        return self._turn_to(newcomer)

    async def _merge(self, newcomer: User, user: User) -> None:
        if await self.find(newcomer, [user]):
            user.trust(newcomer.newest)

    def _turn_to(self, user: User) -> User:
        self._turns += self._user is not None
        self._user = user
        self._asked.clear()  # The earlier answers were about the earlier user.
        self.engine.follow_user()
        return user

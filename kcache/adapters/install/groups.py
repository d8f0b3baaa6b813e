"""The engines that take turns with each other: those of one event loop, or of all threads."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from kcache.adapters.install.contract import StockBackend
from kcache.adapters.install.totals import Usage
from kcache.adapters.install.users import User, Users
from kcache.consistency import Observations
from kcache.engine.options import Options
from kcache.util import clock, tasks
from kcache.util.runtime import Runtime

_SECONDS_BETWEEN_SWEEPS = 60.0


class EngineGroup:
    """Holds the users of each server and library, and closes their engines once they are spent."""

    def __init__(
        self,
        options: Options,
        observations: Callable[[Hashable], Observations],
        runtime: Runtime,
        new_runtime: Callable[[], Runtime],
    ) -> None:
        self.runtime = runtime
        self._options = options
        self._observations = observations
        self._new_runtime = new_runtime
        self._servers: dict[Hashable, Users] = {}
        self._retiring: list[User] = []
        self._retired: list[Usage] = []
        self._next_sweep = clock.now() + _SECONDS_BETWEEN_SWEEPS

    @property
    def users(self) -> list[User]:
        return [user for users in list(self._servers.values()) for user in users.all]

    @property
    def is_active(self) -> bool:
        """Whether it may have tasks or connections, and so cannot simply be dropped."""
        return any(user.backend.used or not user.engine.idle for user in self.users)

    def users_of(self, client: StockBackend) -> Users:
        if clock.now() > self._next_sweep:
            self._sweep()
        key = id(client.codec), client.server
        if key not in self._servers:
            observations = self._observations(client.server)
            self._servers[key] = Users(self._options, observations, self.runtime, self._new_runtime)
        return self._servers[key]

    def usage(self) -> Usage:
        with self.runtime.lock:
            return Usage.total([*self._retired, *(Usage.of(user.engine) for user in self.users)])

    async def close(self) -> None:
        engines = [user.engine for user in [*self.users, *self._retiring]]
        await tasks.clean_up(self.runtime.close, *(engine.close for engine in engines))

    def _sweep(self) -> None:
        self._next_sweep = clock.now() + _SECONDS_BETWEEN_SWEEPS
        spent = [user for users in self._servers.values() for user in users.remove_spent()]
        self._servers = {key: users for key, users in self._servers.items() if users.all}
        for user in spent:
            self._retired = [Usage.total([*self._retired, Usage.of(user.engine).ended()])]
            self._retiring.append(user)
            self.runtime.spawn(self._retire(user), "close an unused engine")

    async def _retire(self, user: User) -> None:
        await user.engine.close()
        self._retiring.remove(user)

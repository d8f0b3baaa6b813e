"""What the transport needs from a quota: an entry of `write_budgets` that paces creates.

A quota decides from what informers see, and informers are built on the transport. So it is
implemented in a higher layer, and the transport knows only these two interfaces.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from kcache.transport.messages import Request, Response
from kcache.transport.statistics import QuotaStatistics
from kcache.util.tasks import Tasks

OpenInformer = Callable[..., Any]
"""The engine's `informer` method, which takes the arguments of `ApiClient.informer`."""


class Quota(ABC):
    """The settings of a quota, which any number of clients may be given.

    It covers the requests that may create its resource: a POST to the collection, and a
    server-side apply. Its `str` names it in errors and logs.
    """

    resource: str | type
    namespace: str | None
    max_queued: int

    @abstractmethod
    def start(self, informer: OpenInformer, tasks: Tasks) -> QuotaLimiter:
        """Called once by each client, at its first covered create.

        Its informers, and the tasks that it starts in `tasks`, end with the client.
        """


class QuotaLimiter(ABC):
    """Decides when each of one client's creates may go."""

    def covers(self, request: Request) -> bool:
        """Whether a create of the right resource and namespace counts, as by its labels."""
        return True

    @abstractmethod
    async def admit(self, request: Request) -> None:
        """Return when the create may be sent, or raise WriteBudgetError to refuse it.

        Called for one create at a time, in order of arrival, and not again for a retry.
        """

    @abstractmethod
    def finished(self, request: Request, response: Response | None) -> None:
        """Called once for each admitted create. With no response, it may or may not be stored."""

    @abstractmethod
    def cause(self) -> str:
        """Why creates have to wait now, for logs and timeouts."""

    @abstractmethod
    def statistics(self) -> QuotaStatistics:
        """May be called from any thread. The transport fills in `waiting`."""

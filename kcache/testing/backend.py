"""What answers a test server's requests: the fake apiserver, or a real one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping

from kcache.testing.access import ADMIN
from kcache.testing.apiserver.messages import Document, Reply, Request, Stream
from kcache.testing.apiserver.resources import Resource
from kcache.testing.apiserver.server import ApiServer
from kcache.testing.apiserver.settings import Settings
from kcache.testing.apiserver.status import StatusError
from kcache.testing.loop_thread import LoopThread
from kcache.testing.simulation.manager import Simulation


class Backend(ABC):
    """What `Objects`, `Faults` and the HTTP server need of an apiserver, fake or real.

    Its coroutines and `authenticate` run on the server's thread, and the rest on the test's.
    """

    def __init__(self, settings: Settings, loop: LoopThread) -> None:
        self._loop = loop
        # In front of a real server, this one serves only to know users and resource names.
        self._apiserver = ApiServer(settings)
        self._access, self._catalog = self._apiserver.access, self._apiserver.catalog
        self.tokens = self._access.tokens

    @abstractmethod
    def fake(self) -> ApiServer:
        """The fake's internals, for what a real server cannot be made to do."""

    @abstractmethod
    def simulation(self) -> Simulation: ...

    @abstractmethod
    async def open(self) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def serve(self, request: Request) -> Reply | Stream: ...

    @abstractmethod
    def seed(self, documents: list[Document]) -> bool:
        """Store objects without validation. False if this server cannot."""

    @abstractmethod
    def await_definition(self, definition: Document) -> None:
        """Block until the resources of a CustomResourceDefinition are served."""

    @abstractmethod
    def restart(self) -> None: ...

    def authenticate(self, request: Request) -> None:
        self._access.authenticate(request)

    def unenforced(self) -> list[str]:
        return list(self._apiserver.writer.unenforced.said)

    def resolve(self, name: str | type) -> Resource:
        return self._catalog.resolve(name)

    def resource_of(self, document: Document) -> Resource:
        return self._catalog.for_kind(document["apiVersion"], document["kind"])

    def send(
        self, method: str, path: str, query: Mapping[str, str], content_type: str, body: bytes
    ) -> Reply:
        """Serve a request of the administrator's, past the request log and the faults."""
        headers = {"Content-Type": content_type, "User-Agent": "kcache-testing"}
        request = Request(method, path, query, headers, body, user=ADMIN)
        try:
            reply = self._loop.run(lambda: self.serve(request))
        except StatusError as error:
            return error.reply()
        assert isinstance(reply, Reply)
        return reply


class FakeBackend(Backend):
    """The fake apiserver with its simulated controllers."""

    def __init__(self, settings: Settings, loop: LoopThread) -> None:
        super().__init__(settings, loop)
        self._simulation = Simulation(self._apiserver)

    def fake(self) -> ApiServer:
        return self._apiserver

    def simulation(self) -> Simulation:
        return self._simulation

    async def open(self) -> None:
        self._apiserver.schedule_bookmarks()

    async def close(self) -> None:
        """Its timers end with the event loop."""

    async def serve(self, request: Request) -> Reply | Stream:
        return await self._apiserver.serve(request)

    def seed(self, documents: list[Document]) -> bool:
        def store() -> None:
            try:
                for document in documents:
                    self._apiserver.seed(self.resource_of(document), document)
            finally:
                self._apiserver.run_controllers()

        self._loop.call(store)
        return True

    def await_definition(self, definition: Document) -> None:
        """The fake serves a definition as soon as it is stored."""

    def restart(self) -> None:
        self._loop.call(self._apiserver.compact)

"""What lies behind a test server's public parts."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping

from kcache.testing.access import ADMIN
from kcache.testing.apiserver.messages import Document, Reply, Request, Stream
from kcache.testing.apiserver.model import Model
from kcache.testing.apiserver.refusals import Refusal
from kcache.testing.apiserver.resources import Resource
from kcache.testing.apiserver.settings import Settings
from kcache.testing.gateway import Gateway
from kcache.testing.runner import Runner
from kcache.testing.simulation.engine import Simulation


class Machinery(ABC):
    """Its coroutines and `authenticate` run on the server's thread, the rest on the test's."""

    gateway: Gateway

    def __init__(self, settings: Settings) -> None:
        self.runner = Runner()
        self._model = Model(settings)
        self.tokens = self._model.authority.tokens

    @property
    @abstractmethod
    def model(self) -> Model: ...

    @property
    @abstractmethod
    def simulation(self) -> Simulation: ...

    @abstractmethod
    async def serve(self, request: Request) -> Reply | Stream: ...

    @abstractmethod
    def seed(self, documents: list[Document]) -> bool:
        """Store objects unchecked, or say that this server cannot."""

    @abstractmethod
    def await_definition(self, definition: Document) -> None: ...

    @abstractmethod
    def reboot(self) -> None: ...

    async def open(self, log: list[Request], port: int) -> None:
        self.gateway = Gateway(self, log, port)
        await self.gateway.listen()
        self._model.watches.schedule_bookmarks()

    async def close(self) -> None:
        await self.gateway.close()

    def authenticate(self, request: Request) -> None:
        self._model.authority.authenticate(request)

    def resolve(self, name: str | type) -> Resource:
        return self._model.catalog.resolve(name)

    def resource_of(self, document: Document) -> Resource:
        return self._model.catalog.for_kind(document["apiVersion"], document["kind"])

    def send(
        self, method: str, path: str, query: Mapping[str, str], content_type: str, body: bytes
    ) -> Reply:
        headers = {"Content-Type": content_type, "User-Agent": "kcache-testing"}
        request = Request(method, path, query, headers, body, user=ADMIN)
        try:
            reply = self.runner.run(lambda: self.serve(request))
        except Refusal as refusal:
            return refusal.reply()
        assert isinstance(reply, Reply)
        return reply


class FakeMachinery(Machinery):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._simulation = Simulation(self._model)

    @property
    def model(self) -> Model:
        return self._model

    @property
    def simulation(self) -> Simulation:
        return self._simulation

    async def serve(self, request: Request) -> Reply | Stream:
        return await self._model.serve(request)

    def seed(self, documents: list[Document]) -> bool:
        def store() -> None:
            try:
                for document in documents:
                    self._model.seed(self.resource_of(document), document)
            finally:
                self._model.settle()

        self.runner.call(store)
        return True

    def await_definition(self, definition: Document) -> None:
        """The fake serves a definition as soon as it is stored."""

    def reboot(self) -> None:
        self.runner.call(self._model.store.compact)

"""Stock clients of each library, behind one asynchronous face."""

import asyncio
import contextlib

import pytest

import kcache
from tests.support import until

PACKAGES = ["kubernetes_asyncio", "kubernetes", "kubernetes.aio"]


class Library:
    """Makes a new `Configuration` and `ApiClient` for each call, as many programs do."""

    def __init__(self, package, cluster):
        self.package = package
        self.client = pytest.importorskip(f"{package}.client")
        self._is_async = package != "kubernetes"
        self._cluster = cluster

    def token_of(self, user):
        return self._cluster.configuration_for(user).api_key["BearerToken"].split()[1]

    def configuration(self, token):
        admin = self._cluster.configuration_for("admin")
        configuration = self.client.Configuration(host=admin.host)
        configuration.ssl_ca_cert, configuration.proxy = admin.ssl_ca_cert, None
        if token:
            configuration.api_key = dict.fromkeys(
                ["BearerToken", "authorization"], f"Bearer {token}"
            )
        return configuration

    @contextlib.asynccontextmanager
    async def connect(self, *, token=..., headers=(), kind=None):
        """A client, by default the administrator's."""
        token = self.token_of("admin") if token is ... else token
        api = (kind or self.client.ApiClient)(self.configuration(token))
        api.default_headers.update(headers)
        async with contextlib.AsyncExitStack() as stack:
            yield (
                await stack.enter_async_context(api) if self._is_async else stack.enter_context(api)
            )

    async def call(self, method, *arguments, api=None, **options):
        """A method of CoreV1Api, on `api` or on a client of its own with these options."""
        async with contextlib.nullcontext(api) if api else self.connect(**options) as api:
            function = getattr(self.client.CoreV1Api(api), method)
            if self._is_async:
                return await function(*arguments)
            return await asyncio.to_thread(function, *arguments)

    async def read(self, namespace, name="a", **options):
        return await self.call("read_namespaced_config_map", name, namespace, **options)

    async def write(self, namespace, name="a", value="1", **options):
        body = {"metadata": {"name": name}, "data": {"value": value}}
        return await self.call("create_namespaced_config_map", namespace, body, **options)

    async def is_hit(self, namespace, **options):
        before = kcache.statistics().hits
        await self.read(namespace, **options)
        return kcache.statistics().hits > before

    async def warm(self, namespace, **options):
        await until(lambda: self.is_hit(namespace, **options))

    async def refusal(self, namespace, **options):
        with pytest.raises(self.client.ApiException) as caught:
            await self.read(namespace, **options)
        return caught.value.status


def lists():
    return sum(informer.lists for informer in kcache.statistics().informers)

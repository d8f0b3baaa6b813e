"""The Configuration that `load_configuration` returns."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from kubernetes_asyncio.client import Configuration

from kcache.clients.credentials import Credentials, credentials_of, resolved, token_in
from kcache.config.settings import Settings
from kcache.config.sources import Expiring, Source, Unpickled
from kcache.errors import ConfigurationError
from kcache.host.aiohttp_private import proxy_headers

_STOCK_DEBUG: Any = vars(Configuration)["debug"]


class _KeyPairPath:
    """`cert_file` or `key_file`: what was assigned, or else what a plugin gave most recently."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, configuration: LoadedConfiguration | None, owner: type) -> Any:
        if configuration is None:
            return self
        return vars(configuration).get(self._name) or configuration._source.latest.key_pair

    def __set__(self, configuration: LoadedConfiguration, path: str | None) -> None:
        vars(configuration)[self._name] = path


class LoadedConfiguration(Configuration):
    """A stock Configuration whose credentials stay fresh, in its copies too."""

    namespace = "default"
    """The namespace of the context or the service account."""
    context: str | None = None
    """The name of the kubeconfig's context, if one was used."""

    # `kubernetes.aio` 37 reads these too.
    ca_cert_data = None
    retries = None
    ignore_operation_servers = False

    _source = Source()
    _impersonation: tuple[tuple[str, str], ...] = ()
    _compression = True

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._Configuration__debug = False
        super().__init__(*arguments, **options)

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        self = cls(settings.host)
        self.namespace, self.context = settings.namespace, settings.context
        self.ssl_ca_cert, self.verify_ssl = settings.authority, settings.verify
        self.tls_server_name = settings.tls_server_name
        # Python 3.13 refuses the authorities of many older clusters, which kubectl accepts.
        self.disable_strict_ssl_verification = True
        self.cert_file, self.key_file = settings.key_pair or (None, None)
        if settings.authorization:
            self.api_key["BearerToken"] = settings.authorization
        if settings.proxy:
            self.proxy, self.proxy_headers = settings.proxy.url, proxy_headers(settings.proxy.login)
        # Stock clients would obey HTTPS_PROXY where kubectl goes straight to the server.
        self.trust_env = not settings.bypasses_proxy
        self._source, self._impersonation = settings.source, settings.impersonation
        self._compression = settings.compression
        return self

    @classmethod
    def set_default(cls, default: Configuration | None) -> None:
        # The stock method would set it on this subclass, where no client looks.
        Configuration.set_default(default)

    @property
    def debug(self) -> bool:
        return self._Configuration__debug

    @debug.setter
    def debug(self, value: bool) -> None:
        # The stock setter resets process-wide log levels, on every construction and copy.
        if value != self.debug:
            _STOCK_DEBUG.fset(self, value)

    def __copy__(self) -> LoadedConfiguration:
        # Or `copy.copy` would go through `__getstate__`, and lose the credentials.
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        # Every model refers to the default Configuration, so this one may end up in a pickled pod.
        secret = dict.fromkeys(("cert_file", "key_file", "ssl_ca_cert", "proxy", "proxy_headers"))
        return {**vars(self), **secret, "api_key": {}, "_source": Unpickled()}

    async def _refresh(self, *, rejected: bool = False) -> None:
        if (renewal := self._source.renewal(rejected=rejected)) is not None:
            await asyncio.wrap_future(renewal)
        self._adopt(rejected)

    def _refresh_blocking(self) -> None:
        if (renewal := self._source.renewal()) is not None:
            renewal.result()
        self._adopt(False)

    def _adopt(self, rejected: bool) -> None:
        self._source.check(rejected=rejected)
        credential = self._source.latest
        if credential.token:
            self.api_key["BearerToken"] = f"Bearer {credential.token}"
        elif credential.key_pair:
            self.api_key.pop("BearerToken", None)

    def _refuse_impersonation(self) -> None:
        if self._impersonation:
            raise ConfigurationError(
                f"this configuration impersonates {self._impersonation[0][1]!r}, and a stock"
                " client would act with the real user's rights instead; use kcache.ApiClient"
            )

    if not TYPE_CHECKING:
        cert_file = _KeyPairPath()
        key_file = _KeyPairPath()

        # Stock clients call these for each request; they are plain functions in release 32.
        if inspect.iscoroutinefunction(Configuration.auth_settings):

            async def auth_settings(self):
                self._refuse_impersonation()
                await self._refresh()
                return await super().auth_settings()

            async def get_api_key_with_prefix(self, *arguments, **options):
                await self._refresh()
                return await super().get_api_key_with_prefix(*arguments, **options)

        else:

            def auth_settings(self):
                self._refuse_impersonation()
                self._refresh_blocking()
                return super().auth_settings()

            def get_api_key_with_prefix(self, *arguments, **options):
                self._refresh_blocking()
                return super().get_api_key_with_prefix(*arguments, **options)


class _LoadedCredentials(Credentials):
    """The credentials of a LoadedConfiguration, which are renewed without blocking the loop."""

    configuration: LoadedConfiguration
    is_refreshed_by_stock_code = False

    @property
    def may_rotate(self) -> bool:
        return type(self.configuration._source) is not Source or super().may_rotate

    @property
    def is_renewed_on_demand(self) -> bool:
        return isinstance(self.configuration._source, Expiring) or super().is_renewed_on_demand

    @property
    def extra_headers(self) -> Sequence[tuple[str, str]]:
        plain = () if self.configuration._compression else (("Accept-Encoding", "identity"),)
        return (*self.configuration._impersonation, *plain)

    async def refresh(self, *, rejected: bool = False) -> str | None:
        # Past its own `auth_settings`, which serves stock clients: that may block, or refuse.
        await self.configuration._refresh(rejected=rejected)
        return token_in(await resolved(Configuration.auth_settings(self.configuration)))


credentials_of.register(LoadedConfiguration, _LoadedCredentials)

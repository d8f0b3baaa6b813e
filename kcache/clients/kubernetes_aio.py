"""The one class that a program on `kubernetes.aio` has to change."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from kubernetes.aio import client

from kcache.clients.async_client import CachingClient, ClassicClient
from kcache.clients.decoding import Decoder
from kcache.engine.options import Options

_IS_CLASSIC = hasattr(client.ApiClient, "request")


class _PydanticClient(CachingClient):
    """What release 37 needs."""

    def response_deserialize(self, response_data: Any, response_types_map: Any = None) -> Any:
        stock = super(_PydanticClient, type(self)).response_deserialize  # type: ignore[misc]
        return self._decoder.decode(stock, self, response_data, response_types_map)


if TYPE_CHECKING or not _IS_CLASSIC:  # noqa: SIM108 (a type checker needs the statement)
    _Base = _PydanticClient
else:
    _Base = ClassicClient


class ApiClient(_Base, client.ApiClient):
    """A `kubernetes.aio` ApiClient whose gets, lists and watches come from caches where they can.

    It takes the stock client's arguments, and then the keyword-only options of `kcache.ApiClient`,
    whose methods it has too.
    """

    _library = client
    _decoder = Decoder(client, lazy=True)

    def __init__(
        self,
        configuration: client.Configuration | None = None,
        header_name: str | None = None,
        header_value: str | None = None,
        cookie: str | None = None,
        pool_threads: int = 1,
        **options: Any,
    ) -> None:
        stock_arguments = (configuration, header_name, header_value, cookie)
        only_in_36 = (pool_threads,) if _IS_CLASSIC else ()
        super().__init__(Options(**options), *stock_arguments, *only_in_36)

"""The one class that a program has to change."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from types import EllipsisType

from kubernetes_asyncio import client
from kubernetes_asyncio.client import Configuration

from kcache.clients.async_client import ClassicClient
from kcache.clients.decoding import Decoder
from kcache.engine.options import CacheEntry, Options
from kcache.host.socks import use_socks_proxy
from kcache.transport.budgets import WriteBudget
from kcache.transport.quotas import Quota
from kcache.transport.throttle import Throttle

_ADAPTIVE = Throttle()


class ApiClient(ClassicClient, client.ApiClient):
    """A kubernetes-asyncio `ApiClient` whose gets, lists and watches come from caches if they can.

    The first five arguments are the stock client's. Times are seconds. Use it with `async with`,
    or call `await close()`. It belongs to the event loop that it was made in.

    Args:
        cache: `"auto"`, None, or a list of resources, `Cached` entries and perhaps `"auto"`.
        max_staleness: How old the data that a cache answers with may be. By default 30 s
            for drop-in reads, and 90 s for listers, informers and readiness.
        trust_misses: Answer 404 from the cache, without asking the server to confirm.
        sync_timeout: How long anything waits for a cache's first list. It is also the default of
            each method's `timeout`.
        retries: How often a request is sent again, where that is safe.
        request_timeout: `_request_timeout` for calls that give none. Watches and followed logs are
            exempt.
        throttle: How requests are held back under overload. None turns that off.
        write_budgets: Ceilings on the rate of writes: `WriteBudget` and `LoadQuota` entries.
        discovery_cache: A folder, or None for memory only. By default, the user's cache folder.
    """

    _library = client
    _decoder = Decoder(client, lazy=True)

    def __init__(
        self,
        configuration: Configuration | None = None,
        header_name: str | None = None,
        header_value: str | None = None,
        cookie: str | None = None,
        pool_threads: int = 1,
        *,
        cache: CacheEntry | Iterable[CacheEntry] | None = "auto",
        max_staleness: float | None = None,
        trust_misses: bool = False,
        sync_timeout: float = 60,
        retries: int = 10,
        request_timeout: float | None = None,
        throttle: Throttle | None = _ADAPTIVE,
        write_budgets: Sequence[WriteBudget | Quota] = (),
        discovery_cache: str | os.PathLike[str] | EllipsisType | None = ...,
    ) -> None:
        options = Options(
            cache=cache,
            max_staleness=max_staleness,
            trust_misses=trust_misses,
            sync_timeout=sync_timeout,
            retries=retries,
            request_timeout=request_timeout,
            throttle=throttle,
            write_budgets=write_budgets,
            discovery_cache=discovery_cache,
        )
        stock_arguments = (configuration, header_name, header_value, cookie, pool_threads)
        super().__init__(options, *stock_arguments)
        use_socks_proxy(self.rest_client)

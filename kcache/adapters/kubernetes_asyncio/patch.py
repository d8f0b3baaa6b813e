"""The part of `kcache.install()` that concerns kubernetes-asyncio."""

from collections.abc import Callable

from kubernetes_asyncio.stream import WsApiClient

from kcache.adapters.aio.patching import Patch
from kcache.adapters.install.contract import Router
from kcache.adapters.kubernetes_asyncio.library import LIBRARY


def patch(router: Router) -> Callable[[], None]:
    return Patch(LIBRARY, router, WsApiClient).undo

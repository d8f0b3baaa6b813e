"""The part of `kcache.install()` that concerns `kubernetes.aio`."""

from collections.abc import Callable

from kubernetes import aio

from kcache.adapters.aio.patching import Patch
from kcache.adapters.install.contract import Router
from kcache.adapters.kubernetes_aio.library import LIBRARY


def patch(router: Router) -> Callable[[], None]:
    # Release 36 has no `stream`.
    ws_client = aio.stream.WsApiClient if hasattr(aio, "stream") else None
    return Patch(LIBRARY, router, ws_client).undo

"""The part of `kcache.install()` that concerns the synchronous `kubernetes` client."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from kubernetes import client

from kcache.adapters.install.contract import Router
from kcache.adapters.kubernetes.credentials import take_authorization
from kcache.adapters.kubernetes.interceptor import Interceptor
from kcache.adapters.kubernetes.methods import changes
from kcache.adapters.kubernetes.stock import CallingClient
from kcache.adapters.wrapping import wrap
from kcache.transport.messages import Request, Response


def patch(router: Router) -> Callable[[], None]:
    """Wrap the methods in place, which covers subclasses and the clients that exist already."""
    undo = contextlib.ExitStack()
    for name, change in changes(functools.partial(_ToRouter, router)).items():
        undo.callback(wrap(client.ApiClient, name, change))
    return undo.close


class _ToRouter(Interceptor):
    """Takes a stock client's call to the engine of its server and user."""

    def __init__(self, router: Router, api: Any) -> None:
        super().__init__(api, router.threads)
        self._router = router

    def handle(self, request: Request) -> Response | None:
        backend = CallingClient(self._api, take_authorization(request.headers), self._runtime)
        if not request.url.startswith(f"{backend.host}/"):
            return None
        return self._runtime.run(self._router.handle(request, backend))

"""kubernetes-asyncio, as the shared async code sees it."""

from kubernetes_asyncio import client

from kcache.adapters.aio.classic import ClassicLibrary

LIBRARY = ClassicLibrary(client)

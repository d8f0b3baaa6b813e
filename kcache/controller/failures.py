"""Failed requests, described for logs and statistics."""

from __future__ import annotations

from kubernetes_asyncio.client.exceptions import ApiException

from kcache.objects.documents import status_of


def describe(error: Exception) -> str:
    """One line, where an ApiException would print all its headers."""
    if isinstance(error, ApiException):
        return f"{error.status} {status_of(error.body).get('message', error.reason)}"
    if isinstance(error, TimeoutError) and not str(error):
        return "the server did not answer in time"
    return f"{type(error).__name__}: {error}"

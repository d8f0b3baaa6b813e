"""The error for an API that may exist, but cannot say what it serves."""

from __future__ import annotations

from kcache.errors import ApiError


class UnavailableResourceError(ApiError):
    """Discovery is down, for the whole server or for the API group that was asked about."""

    def __init__(self, message: str) -> None:
        super().__init__(message, status=503)

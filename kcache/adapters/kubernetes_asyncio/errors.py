"""Importing this makes every `kcache.ApiError` one of kubernetes-asyncio's `ApiException`s."""

from kubernetes_asyncio.client.exceptions import ApiException

from kcache.errors import extend_api_error

extend_api_error(ApiException)

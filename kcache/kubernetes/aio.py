"""kcache for `kubernetes.aio`, the async half of the official package since its release 36."""

from kcache.adapters.kubernetes_aio.api_client import ApiClient

__all__ = ["ApiClient"]

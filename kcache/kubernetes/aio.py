"""kcache for `kubernetes.aio`, the async half of the official package since its release 36."""

from kcache.clients.kubernetes_aio import ApiClient

__all__ = ["ApiClient"]

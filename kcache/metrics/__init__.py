"""A Prometheus collector over the `statistics()` of clients, controllers, drainers and more."""

try:
    from kcache.metrics.collector import Collector
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "kcache.metrics needs prometheus-client, which the extra `metrics` installs",
        name=error.name,
    ) from error

__all__ = ["Collector"]

"""Many clusters at once, each spoken to directly, and the spreading of replicas over them."""

from kcache.fleet.answers import Answers, ClusterUnavailableError
from kcache.fleet.fleet import Fleet
from kcache.fleet.informer import FleetEvent, FleetInformer
from kcache.fleet.scaler import QueueScaler
from kcache.fleet.shares import spread
from kcache.fleet.spreader import Plan, Spreader

__all__ = [
    "Answers",
    "ClusterUnavailableError",
    "Fleet",
    "FleetEvent",
    "FleetInformer",
    "Plan",
    "QueueScaler",
    "Spreader",
    "spread",
]

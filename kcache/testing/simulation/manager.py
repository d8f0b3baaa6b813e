"""Runs the simulated controllers until they have nothing left to do."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping

from kcache.errors import SelectorError
from kcache.testing.apiserver.server import ApiServer
from kcache.testing.apiserver.status import StatusError
from kcache.testing.apiserver.store import Change
from kcache.testing.simulation.budgets import DisruptionController
from kcache.testing.simulation.cleanup import CleanupController, GarbageCollector
from kcache.testing.simulation.cluster import Cluster, Controller, Ref
from kcache.testing.simulation.nodes import Kubelet, Scheduler
from kcache.testing.simulation.volumes import VolumeController
from kcache.testing.simulation.workloads import WorkloadController

# Earlier parts run first. Budgets come last, so that they count pods when those stop changing.
_PARTS: dict[str, Callable[[Cluster], Controller]] = {
    "scheduler": Scheduler,
    "kubelet": Kubelet,
    "volumes": VolumeController,
    "garbage": GarbageCollector,
    "workloads": WorkloadController,
    "cleanup": CleanupController,
    "budgets": DisruptionController,
}
_DELAYS: dict[str, float] = dict.fromkeys(["start", "stop", "budget", "detach", "attach"], 0)
_DELAYS["disruption"] = 120  # As in the real disruption controller.
_log = logging.getLogger("kcache.testing")


class Simulation:
    """Queues the objects that each change affects, and has the controllers reconcile them."""

    def __init__(self, apiserver: ApiServer) -> None:
        self._apiserver = apiserver
        self._cluster = Cluster(apiserver, self._again)
        self._queues: dict[Controller, dict[Ref, None]] = {}
        self._current: tuple[Controller, Ref] | None = None
        apiserver.store.listeners.append(self._on_change)
        apiserver.after_write = self._run
        self.configure(["cleanup"], None)

    def configure(self, parts: Collection[str] | None, delays: Mapping[str, float] | None) -> None:
        chosen = set(_PARTS if parts is None else [parts] if isinstance(parts, str) else parts)
        for given, known, what in ((chosen, _PARTS, "part"), (delays or {}, _DELAYS, "delay")):
            if wrong := set(given) - set(known):
                raise ValueError(f"there is no {what} {min(wrong)!r}, only {', '.join(known)}")
        self._cluster.parts, self._cluster.delays = chosen, _DELAYS | dict(delays or {})
        self.reload()

    def reload(self) -> None:
        """Start afresh from what the store holds."""
        cluster = self._cluster
        cluster.reset()
        self._queues = {make(cluster): {} for name, make in _PARTS.items() if name in cluster.parts}
        for resource in cluster.resources():
            for record in cluster.store.records(resource):
                self._on_change(Change("ADDED", resource, record, None))
        self._run()

    def _on_change(self, change: Change) -> None:
        if self._cluster.parts - {"cleanup"}:  # The default part needs no index, which is costly.
            self._cluster.index(change)
        for controller, queue in self._queues.items():
            queue |= dict.fromkeys(controller.affected(change))

    def _run(self) -> None:
        while controller := next((each for each, queue in self._queues.items() if queue), None):
            queue = self._queues[controller]
            del queue[ref := next(iter(queue))]
            resource, document = self._cluster.resource(ref), self._cluster.get(ref)
            if resource is None or document is None:
                continue
            self._current = controller, ref
            try:
                controller.reconcile(resource, document)
            except (StatusError, SelectorError) as refusal:
                # A real controller would report this in an Event, and carry on.
                _log.warning("simulating %s %s: %s", resource, ref.name, refusal)
            self._apiserver.extensions.run_controllers()

    def _again(self) -> Callable[[], None]:
        assert self._current is not None
        controller, ref = self._current

        def repeat() -> None:
            self._queues[controller][ref] = None
            self._run()

        return repeat

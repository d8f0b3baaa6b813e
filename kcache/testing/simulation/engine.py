"""Runs the simulated controllers until they have nothing left to do."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping

from kcache.errors import SelectorError
from kcache.testing.apiserver.model import Model
from kcache.testing.apiserver.refusals import Refusal
from kcache.testing.apiserver.store import Change
from kcache.testing.simulation.budgets import Budgets
from kcache.testing.simulation.cleanup import Cleanup, Garbage
from kcache.testing.simulation.nodes import Kubelet, Scheduler
from kcache.testing.simulation.volumes import Volumes
from kcache.testing.simulation.workloads import Workloads
from kcache.testing.simulation.world import Controller, Ref, World

# In order of precedence: budgets come last so that they are counted once the rest has settled.
_PARTS: dict[str, Callable[[World], Controller]] = {
    "scheduler": Scheduler,
    "kubelet": Kubelet,
    "volumes": Volumes,
    "garbage": Garbage,
    "workloads": Workloads,
    "cleanup": Cleanup,
    "budgets": Budgets,
}
_DELAYS: dict[str, float] = dict.fromkeys(["start", "stop", "budget", "detach", "attach"], 0)
_DELAYS["disruption"] = 120  # As in the real disruption controller.
_log = logging.getLogger("kcache.testing")


class Simulation:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._world = World(model, self._again)
        self._queues: dict[Controller, dict[Ref, None]] = {}
        self._current: tuple[Controller, Ref] | None = None
        model.store.listeners.append(self._notice)
        model.after_write = self._run
        self.configure(["cleanup"], None)

    def configure(self, parts: Collection[str] | None, delays: Mapping[str, float] | None) -> None:
        chosen = set(_PARTS if parts is None else [parts] if isinstance(parts, str) else parts)
        for given, known, what in ((chosen, _PARTS, "part"), (delays or {}, _DELAYS, "delay")):
            if wrong := set(given) - set(known):
                raise ValueError(f"there is no {what} {min(wrong)!r}, only {', '.join(known)}")
        self._world.parts, self._world.delays = chosen, _DELAYS | dict(delays or {})
        self.reload()

    def reload(self) -> None:
        """Start afresh from what the store holds."""
        world = self._world
        world.reset()
        self._queues = {make(world): {} for name, make in _PARTS.items() if name in world.parts}
        for resource in world.resources():
            for record in world.store.records(resource):
                self._notice(Change("ADDED", resource, record, None))
        self._run()

    def _notice(self, change: Change) -> None:
        if self._world.parts - {"cleanup"}:  # Which needs no index, and so costs tests nothing.
            self._world.index(change)
        for controller, queue in self._queues.items():
            queue |= dict.fromkeys(controller.affected(change))

    def _run(self) -> None:
        while controller := next((each for each, queue in self._queues.items() if queue), None):
            queue = self._queues[controller]
            del queue[ref := next(iter(queue))]
            resource, document = self._world.resource(ref), self._world.get(ref)
            if resource is None or document is None:
                continue
            self._current = controller, ref
            try:
                controller.reconcile(resource, document)
            except (Refusal, SelectorError) as refusal:
                # A real controller would report this in an Event, and carry on.
                _log.warning("simulating %s %s: %s", resource, ref.name, refusal)
            self._model.extensions.settle()

    def _again(self) -> Callable[[], None]:
        assert self._current is not None
        controller, ref = self._current

        def repeat() -> None:
            self._queues[controller][ref] = None
            self._run()

        return repeat

"""Discovery with plain methods, for programs that have no event loop."""

from __future__ import annotations

from kcache.adapters.kubernetes.engines import EnginePerProcess
from kcache.objects.resources import Resource


class Discovery:
    """What the server serves, from the same cache as the client's other reads of discovery."""

    def __init__(self, engines: EnginePerProcess) -> None:
        self._engines = engines

    def resolve(self, name: str | type, *, api_version: str | None = None) -> Resource:
        """The resource that a model class, or a name in any of kubectl's spellings, means."""
        engine, runtime = self._engines.get()
        return runtime.run(engine.discovery.resolve(name, api_version=api_version))

    def resources(self, *, category: str | None = None) -> list[Resource]:
        """Every available resource in its preferred version, or those of one category."""
        engine, runtime = self._engines.get()
        return runtime.run(engine.discovery.resources(category=category))

    def unavailable(self) -> list[str]:
        """The API versions, such as `metrics.k8s.io/v1beta1`, that are registered but down."""
        engine, runtime = self._engines.get()
        return runtime.run(engine.discovery.unavailable())

    def refresh(self) -> None:
        """Check the cache against the server now."""
        engine, runtime = self._engines.get()
        runtime.run(engine.discovery.refresh())

"""The samples of one scrape."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from prometheus_client.metrics_core import Metric
from prometheus_client.utils import floatToGoString

from kcache.metrics.names import MERGES, family_of
from kcache.util.durations import Durations


class Scrape:
    """Merges samples that have equal labels, since Prometheus rejects a scrape with duplicates."""

    def __init__(self) -> None:
        self._samples: dict[str, dict[tuple[str, tuple[tuple[str, str], ...]], float]] = {}

    def put(self, name: str, labels: dict[str, str], value: float | None, suffix: str = "") -> None:
        if value is None:
            return
        samples = self._samples.setdefault(name, {})
        key = name + suffix, tuple((label, text) for label, text in labels.items() if text)
        merge: Any = MERGES.get(name, sum)
        samples[key] = merge((samples[key], value)) if key in samples else value

    def put_durations(self, name: str, labels: dict[str, str], durations: Durations) -> None:
        for bound, count in durations.at_most.items():
            self.put(name, labels | {"le": floatToGoString(bound)}, count, "_bucket")  # type: ignore[no-untyped-call]
        self.put(name, labels, durations.count, "_count")
        self.put(name, labels, durations.seconds, "_sum")

    def families(self) -> Iterator[Metric]:
        for name, samples in self._samples.items():
            family = family_of(name)
            for (sample, labels), value in samples.items():
                family.add_sample(sample, dict(labels), float(value))
            yield family

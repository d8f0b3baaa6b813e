"""Which real server the fake acts as."""

from __future__ import annotations

from dataclasses import dataclass

RELEASES = {"1.25": "1.25.3", "1.29": "1.29.4", "1.34": "1.34.3"}


@dataclass
class Settings:
    """The options of `FakeApiServer`, with their defaults resolved."""

    release: str
    watch_progress: bool
    streaming_lists: bool
    aggregated_discovery: bool
    bookmark_interval: float | None
    history: int
    version_wait: float
    allow_unenforced: bool

    @property
    def minor(self) -> int:
        return int(self.release.split(".")[1])

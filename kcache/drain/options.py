"""A drainer's settings, checked once."""

from __future__ import annotations

from dataclasses import dataclass

from kcache.objects.labels import LabelSelector
from kcache.util.checks import check_seconds

_SWITCHES = (
    "delete_when_stuck",
    "allow_empty_dir",
    "allow_unmanaged",
    "skip_daemon_sets",
    "skip_finished",
    "dry_run",
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """The arguments of a `Drainer`, which documents them."""

    timeout: float
    delete_when_stuck: bool
    pod_selector: LabelSelector
    grace_period: int | None
    allow_empty_dir: bool
    allow_unmanaged: bool
    skip_daemon_sets: bool
    skip_finished: bool
    skip_terminating_after: float | None
    dry_run: bool
    detach_timeout: float
    reattach_timeout: float
    unhealthy_after: float
    retry_interval: float

    def __post_init__(self) -> None:
        # The string "false" from an environment variable must not switch deletion on.
        for name in _SWITCHES:
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        for name in ("timeout", "retry_interval"):
            check_seconds(name, getattr(self, name), endless=True)
        for name in ("detach_timeout", "reattach_timeout", "unhealthy_after"):
            check_seconds(name, getattr(self, name), zero=True, endless=True)
        if (limit := self.skip_terminating_after) is not None:
            check_seconds("skip_terminating_after", limit, zero=True, endless=True)
        grace = self.grace_period
        if grace is not None and (type(grace) is not int or grace < 0):
            raise ValueError(
                "grace_period must be a whole number of seconds from 0 up, or None for each pod's"
                f" own, not {grace!r}"
            )

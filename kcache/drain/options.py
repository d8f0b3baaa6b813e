"""A drainer's settings, checked once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from kcache.drain.rules import Rules
from kcache.objects.labels import LabelSelector
from kcache.util.checks import check_function, check_seconds

_SWITCHES = (
    "delete_when_stuck",
    "allow_empty_dir",
    "allow_unmanaged",
    "skip_daemon_sets",
    "skip_finished",
    "disable_eviction",
    "check_daemon_sets",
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
    dry_run: bool | Literal["server"]
    detach_timeout: float
    reattach_timeout: float
    unhealthy_after: float
    retry_interval: float
    rules: Rules
    disable_eviction: bool
    check_daemon_sets: bool
    replacement_timeout: float | None
    request_timeout: float
    on_server_warning: Callable[[str], object] | None

    @property
    def removal(self) -> Literal["evicted", "deleted"]:
        """What happens to a pod that leaves."""
        return "deleted" if self.disable_eviction else "evicted"

    def __post_init__(self) -> None:
        # The string "false" from an environment variable must not switch deletion on.
        for name in _SWITCHES:
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        if not isinstance(self.dry_run, bool) and self.dry_run != "server":
            raise TypeError(f"dry_run must be True, False or 'server', not {self.dry_run!r}")
        check_seconds("request_timeout", self.request_timeout)
        for name in ("timeout", "retry_interval"):
            check_seconds(name, getattr(self, name), endless=True)
        for name in ("detach_timeout", "reattach_timeout", "unhealthy_after"):
            check_seconds(name, getattr(self, name), zero=True, endless=True)
        for name in ("skip_terminating_after", "replacement_timeout"):
            if (limit := getattr(self, name)) is not None:
                check_seconds(name, limit, zero=True, endless=True)
        if self.on_server_warning is not None:
            check_function("on_server_warning", self.on_server_warning)
        grace = self.grace_period
        if grace is not None and (type(grace) is not int or grace < 0):
            raise ValueError(
                "grace_period must be a whole number of seconds from 0 up, or None for each pod's"
                f" own, not {grace!r}"
            )

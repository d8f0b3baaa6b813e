"""What a reconcile function is given, and what it may give back."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from kcache.util.checks import check_seconds, check_text


@dataclass(frozen=True, slots=True)
class Key:
    """Names an object, which may no longer exist."""

    name: str
    namespace: str | None = None
    _: KW_ONLY
    cluster: str | None = None
    """Set if, and only if, the controller runs on a fleet."""

    def __post_init__(self) -> None:
        check_text("a key's name", self.name)
        if self.namespace == "":  # Two spellings of one key could be reconciled at once.
            object.__setattr__(self, "namespace", None)

    def __str__(self) -> str:
        path = f"{self.namespace}/{self.name}" if self.namespace else self.name
        return f"{self.cluster}:{path}" if self.cluster else path


@dataclass(frozen=True, slots=True, kw_only=True)
class Requeue:
    """Return one to be called again: `after` so many seconds, or else after the key's backoff."""

    after: float | None = None

    def __post_init__(self) -> None:
        if self.after is not None:
            check_seconds("after", self.after, zero=True)

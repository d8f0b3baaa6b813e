"""Reads KCACHE, and the variables beside it that give the options of `install`."""

from __future__ import annotations

import ipaddress
import os
import re
from collections.abc import Callable
from typing import Any

from kcache.clients.startup import OFF, ON
from kcache.engine.options import Auto, Cached, CacheEntry, Options
from kcache.transport.throttle import Throttle

_ENTRY = re.compile(r"-[a-z][-.a-z0-9]*|(?P<name>[a-z][-.a-z0-9]*)(@(?P<namespace>[-a-z0-9]+))?")


def options_from_environment() -> Options:
    """Raises ValueError, with one line that names the variable. Unset, KCACHE counts as `auto`."""
    value = os.environ.get("KCACHE", "").strip() or "auto"
    words = [word.strip() for word in value.lower().split(",") if word.strip()]
    limits = _read(
        Auto, after_reads=int, idle_timeout=float, max_objects=int, max_bytes=int, max_watches=int
    )
    given = _read(
        Options,
        max_staleness=float,
        trust_misses=_switch,
        sync_timeout=float,
        retries=int,
        request_timeout=float,
        discovery_cache=lambda text: None if text.lower() in OFF else text,
        throttle=lambda text: Throttle() if _switch(text) else None,
    )
    if rate := _read(dict, qps=float, burst=int):
        given["throttle"] = _checked("KCACHE_QPS and KCACHE_BURST", lambda: Throttle(**rate))
    if value.lower() in OFF:
        return Options(cache=None, **given)
    entries = _checked(f"KCACHE={value!a}", lambda: _entries(words, Auto(**limits)))
    return Options(cache=entries, shadow="shadow" in words, **given)


def metrics_address() -> tuple[str, int] | None:
    """From KCACHE_METRICS, which is a port, or an IP address and a port."""

    def parse(text: str) -> tuple[str, int]:
        host, _, port = text.rpartition(":")
        if not 0 < int(port) < 2**16:
            raise ValueError("that is not a port")
        return str(ipaddress.ip_address(host.strip("[]") or "127.0.0.1")), int(port)

    return _read(dict, metrics=parse).get("metrics")


def _entries(words: list[str], auto: Auto) -> list[CacheEntry]:
    entries: list[CacheEntry] = []
    for word in words:
        if word in ("auto", "shadow", *ON):
            entries.append(auto)
        elif (found := _ENTRY.fullmatch(word)) is None or word in OFF:
            raise ValueError(
                "expected 'auto', 'shadow', 'off' or a list such as 'auto,-pods,nodes'"
            )
        else:
            entries.append(
                Cached(found["name"], namespace=found["namespace"]) if found["name"] else word
            )
    if all(isinstance(entry, str) for entry in entries):
        raise ValueError("nothing is left to cache; begin with 'auto'")
    return entries


def _read(check: Callable[..., object], **parsers: Callable[[str], Any]) -> dict[str, Any]:
    """The options whose variables are set. `check` takes each as a keyword, and may refuse it."""
    found = {}
    for option, parse in parsers.items():
        if text := os.environ.get(name := f"KCACHE_{option.upper()}", "").strip():
            try:
                check(**{option: (value := parse(text))})
            except (TypeError, ValueError) as error:
                raise ValueError(f"{name}={text!a}: {error}") from None
            found[option] = value
    return found


def _checked(what: str, make: Callable[[], Any]) -> Any:
    try:
        return make()
    except (TypeError, ValueError) as error:
        raise ValueError(f"{what}: {error}") from None


def _switch(text: str) -> bool:
    if text.lower() not in (*ON, *OFF):
        raise ValueError("expected 1 or 0")
    return text.lower() in ON

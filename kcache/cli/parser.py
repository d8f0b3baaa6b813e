"""An argument parser that reads flags and their values as kubectl does."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NoReturn

import durationpy

from kcache import SelectorError
from kcache.objects.labels import parse_label_selector

_BOOLEANS = dict.fromkeys(("1", "t", "true"), True) | dict.fromkeys(("0", "f", "false"), False)


class ArgumentError(Exception):
    """The command line is wrong. The text is one line."""


class Parser(argparse.ArgumentParser):
    """Takes no abbreviations, raises ArgumentError, and has switches such as `--force=false`."""

    def __init__(self, **options: Any) -> None:
        formatter = partial(argparse.RawDescriptionHelpFormatter, max_help_position=32)
        super().__init__(allow_abbrev=False, formatter_class=formatter, **options)
        self._implied: dict[str, str] = {}

    def switch(self, *flags: str, implied: str = "true", **options: Any) -> dict[str, Any]:
        """The options of `add_argument` for flags that take a value only after `=`."""
        self._implied |= dict.fromkeys(flags, implied)
        return {"type": boolean, "default": False, "metavar": ""} | options

    def with_values(self, words: Iterable[str]) -> Iterator[str]:
        """Give each bare switch its value, or argparse would take the next word for it."""
        for word in words:
            yield f"{word}={self._implied[word]}" if word in self._implied else word

    def error(self, message: str) -> NoReturn:
        raise ArgumentError(message.removeprefix("argument "))


def boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return _BOOLEANS[text.lower()]


def dry_run(text: str) -> str | None:
    """`client`, `server` or None. kubectl still takes the true and false of its old releases."""
    if text in ("client", "server"):
        return text
    if text != "none" and text.lower() not in _BOOLEANS:
        raise argparse.ArgumentTypeError(f"{text!r} is not none, client or server")
    return "client" if _BOOLEANS.get(text.lower()) else None


def duration(text: str) -> float:
    """Seconds, from Go's notation."""
    try:
        seconds = float(durationpy.from_str(text).total_seconds())
    except ValueError:
        problem = f"{text!r} is not a duration with a unit, such as 90s or 1h30m"
        raise argparse.ArgumentTypeError(problem) from None
    if seconds < 0:
        raise argparse.ArgumentTypeError(f"{text!r} is negative")
    return seconds


def seconds_or_duration(text: str) -> float:
    return duration(f"{text}s" if text.isdecimal() else text)


def whole_number(least: int | None = None) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[-+]?[0-9]{1,18}", text):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
        if least is not None and int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return parse


def any_selector(text: str) -> str:
    try:
        parse_label_selector(text)
    except SelectorError as error:
        raise argparse.ArgumentTypeError(str(error).splitlines()[0]) from None
    return text


def selector(text: str) -> str:
    # An unset variable often arrives as "".
    if not any_selector(text).strip():
        raise argparse.ArgumentTypeError("the selector is empty, and would match everything")
    return text


def node_name(text: str) -> str:
    """Also takes `node/NAME`, as `kubectl get nodes -o name` prints it."""
    return re.sub(r"^(nodes?|no)/", "", text, flags=re.IGNORECASE)

"""Prints figures as Markdown, for docs/performance.md."""

import itertools

GOAL_HEADER = ["Work", "Goal", "Measured", ""]
MET, MISSED = "met", "**missed**"


def table(header, rows):
    print()
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("|", " | ".join(row), "|", flush=True)


def goals(rows):
    """Takes rows of the work, its goal, what was measured, and whether that meets the goal."""
    table(GOAL_HEADER, [[*row, MET if is_met else MISSED] for *row, is_met in rows])


def mib(value):
    return "" if value is None else f"{value:,.0f} MiB" if value >= 100 else f"{value:.1f} MiB"


def duration(seconds):
    if seconds is None:
        return ""
    size = abs(seconds)
    unit, scale = ("s", 1) if size >= 0.3 else ("ms", 1e3) if size >= 1e-3 else ("µs", 1e6)
    return f"{_rounded(seconds * scale, 3)} {unit}"


def times(ratio):
    return f"{_rounded(ratio, 2)}x"


def span(values, show):
    """The least and the most of several figures, such as those of several libraries."""
    return " to ".join(dict.fromkeys(map(show, (min(values), max(values)))))


def _rounded(value, digits):
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:.{digits}g}"

"""Times every feature, prints the tables of docs/performance.md, and ends with the goals.

    python -m benchmarks [calls scaling ...]

It takes about 40 minutes, on Linux, and needs an idle machine. Each part is also a command of its
own, with options: `python -m benchmarks.calls --help`.
"""

import argparse
import subprocess
import sys

from benchmarks.report import GOAL_HEADER, MET, MISSED, table

PARTS = {
    "peers": ["--chart", "docs/performance.svg"],
    "calls": [],
    "scaling": [],
    "fake": [],
    "short_lived": ["--seconds", "20"],
    "proxy": [],
    "discovery": ["--rounds", "1"],
    "throttle": ["--rounds", "1"],
    "budgets": [],
    "load_quota": [],
    "operators": [],
    "drain": ["--chart", "docs/drain.svg"],
}


def run(part):
    """Pass a part's output on, and give the rows of its goals."""
    command = [sys.executable, "-u", "-m", f"benchmarks.{part}", *PARTS[part]]
    print(f"\n## {part}\n", flush=True)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            if line.endswith((f"| {MET} |\n", f"| {MISSED} |\n")):
                yield line.strip("| \n").split(" | ")
    if process.returncode:
        sys.exit(f"benchmarks.{part} failed")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parts = parser.parse_args().parts or PARTS
    if unknown := [part for part in parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]}")
    rows = [row for part in parts for row in run(part)]
    if rows:
        print("\n## Goals")
        table(GOAL_HEADER, rows)


if __name__ == "__main__":
    main()

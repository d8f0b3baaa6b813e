"""Runs a program to its end, within bounds on time and output."""

from __future__ import annotations

import atexit
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

MAX_OUTPUT_BYTES = 2**20
# A program may leave a child behind, such as a browser, that keeps its pipe open.
_DRAIN_SECONDS = 2.0


@dataclass(frozen=True, repr=False)
class Finished:
    """How a program ended, and its standard output."""

    status: int | None
    """None if it was stopped for taking too long."""
    output: bytes
    """Longer than MAX_OUTPUT_BYTES if it was cut off."""


def is_terminal(descriptor: int) -> bool:
    return os.isatty(descriptor)


def run(
    command: Sequence[str], environment: Mapping[str, str], *, interactive: bool, timeout: float
) -> Finished:
    # At a terminal a person must see its prompts, and Ctrl-C must reach it. Elsewhere it gets a
    # process group of its own, so that a shell script's children can be stopped with it.
    # Its error output may hold secrets, so it goes to a terminal or nowhere, never into a log.
    attended = interactive or is_terminal(2)
    grouped = not attended and sys.platform != "win32"
    process = subprocess.Popen(
        command,
        bufsize=0,
        env=environment,
        stdin=None if interactive else subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=None if attended else subprocess.DEVNULL,
        start_new_session=grouped,
    )

    def stop() -> None:
        with suppress(OSError):
            if grouped and process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()

    output = bytearray()
    reader = threading.Thread(
        target=_keep_start, args=(process.stdout, output), name="kcache plugin", daemon=True
    )
    atexit.register(stop)
    try:
        reader.start()
        status = process.wait(timeout)
    except subprocess.TimeoutExpired:
        status = None
    finally:
        stop()
        process.wait()
        atexit.unregister(stop)
    reader.join(_DRAIN_SECONDS)
    return Finished(status, bytes(output))


def _keep_start(pipe: IO[bytes], into: bytearray) -> None:
    # Closing the pipe at the limit ends a program that would write for ever.
    with pipe:
        while len(into) <= MAX_OUTPUT_BYTES and (chunk := pipe.read(2**16)):
            into += chunk

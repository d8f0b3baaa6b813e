"""Runs a command as a container's entrypoint should: signals and the exit status pass through."""

from __future__ import annotations

import asyncio
import contextlib
import os
import resource
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence

_FORWARDED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGWINCH")
# A terminal sends these to the whole foreground group, so the command has had them already.
_FROM_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH)
_SECONDS_BETWEEN_REAPS = 1.0
_WANTED_DESCRIPTORS = 16384


async def run_command(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Gives its exit status, or minus the signal that ended it. OSError if it cannot start."""
    loop, ended = asyncio.get_running_loop(), asyncio.Event()

    def forward(number: int) -> None:
        if not (number in _FROM_TERMINAL and _is_in_foreground()):
            child.send_signal(number)

    # One that is ignored, as under nohup, stays ignored for the command.
    numbers = [
        n
        for n in map(signal.Signals.__getitem__, _FORWARDED)
        if signal.getsignal(n) is not signal.SIG_IGN
    ]
    for number in numbers:
        loop.add_signal_handler(number, forward, number)
    loop.add_signal_handler(signal.SIGCHLD, ended.set)
    child = subprocess.Popen(command, env=environment, close_fds=False)  # noqa: ASYNC220
    _raise_descriptor_limit()  # Only now, so that the command keeps its own.
    if hasattr(signal, "sigwaitinfo"):  # On macOS, `forward` has to guess who sent a signal.
        block_terminal_signals()
        threading.Thread(target=_forward_from_processes, args=[child], daemon=True).start()
    orphan, next_reap = None, loop.time()
    while child.poll() is None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(ended.wait(), _SECONDS_BETWEEN_REAPS)
        ended.clear()
        if os.getpid() == 1 and loop.time() >= next_reap:
            orphan = _reap_orphans(orphan, child.pid)
            next_reap = loop.time() + _SECONDS_BETWEEN_REAPS
    return child.returncode


def block_terminal_signals() -> None:
    """Each other thread must call this, or it might take one in place of the thread that waits."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _FROM_TERMINAL)


def _forward_from_processes(child: subprocess.Popen[bytes]) -> None:
    while True:
        received = signal.sigwaitinfo(_FROM_TERMINAL)
        if received.si_code <= 0:  # A terminal's come from the kernel, whose codes are positive.
            child.send_signal(received.si_signo)


def exit_as(status: int) -> int:
    """End this process by the signal that ended the command, if one did. Else give its status."""
    if status < 0 and os.getpid() != 1:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    return status if status >= 0 else 128 - status


def _is_in_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = (
            _WANTED_DESCRIPTORS
            if hard == resource.RLIM_INFINITY
            else min(hard, _WANTED_DESCRIPTORS)
        )
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _reap_orphans(seen: int | None, command: int) -> int | None:
    """Process 1 inherits all orphans. Gives the zombie that it has left for the next call.

    A credential plugin is a child too, but is waited for at once. So zombies are reaped only if one
    has lain there since the last call.
    """

    def first_zombie() -> int | None:
        with contextlib.suppress(ChildProcessError):
            found = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            return found.si_pid if found and found.si_pid != command else None
        return None

    if (zombie := first_zombie()) != seen:
        return zombie
    while zombie is not None:
        os.waitpid(zombie, 0)
        zombie = first_zombie()
    return None

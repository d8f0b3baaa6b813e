"""Runs a command as a container's entrypoint should: signals and the exit status pass through.

The command stays in this process's group, so that a shell, a pipeline and `kill -- -GROUP` treat it
as they would without kcache.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import resource
import signal
import sys
import threading
from collections.abc import Mapping, Sequence

# These cannot be caught, or tell of this process's own faults, limits and children.
_NOT_FORWARDED = {
    *(signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGPIPE, signal.SIGXCPU),
    *(signal.SIGXFSZ, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL),
    *(signal.SIGTRAP, signal.SIGSYS),
}
# A terminal sends these to a whole group, so the command may have had them already.
_FROM_TERMINAL = {
    *(signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH),
    *(signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU),
}
# Python ignores these, and the command would inherit that.
_RESTORED = (signal.SIGPIPE, signal.SIGXFSZ)
# Linux's __WNOTHREAD. Orphans become children of the main thread, while a credential plugin is the
# child of another, which needs its status.
_OF_THIS_THREAD = 0x20000000
_WANTED_DESCRIPTORS = 16384


class NotStartedError(OSError):
    """The command could not be executed."""


def end_on_signals() -> None:
    """Until the command runs, a signal ends this process, as it would have ended the command."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if os.getpid() == 1:  # It gets only the signals that it has handlers for.
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
            if signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, lambda number, _: os._exit(128 + number))


class Command:
    """Must be made and waited for on the main thread. Raises NotStartedError."""

    def __init__(self, words: Sequence[str], environment: Mapping[str, str]) -> None:
        self._loop = loop = asyncio.get_running_loop()
        self._status: asyncio.Future[int] = loop.create_future()
        for number in signal.valid_signals() - _NOT_FORWARDED:
            # One that is ignored, as under nohup, stays ignored for the command.
            if signal.getsignal(number) is not signal.SIG_IGN:
                loop.add_signal_handler(number, self._forward, number, None)
        loop.add_signal_handler(signal.SIGCHLD, self._reap)
        # On macOS, `_forward` has to guess who sent a signal.
        awaited = _FROM_TERMINAL if hasattr(signal, "sigwaitinfo") else ()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
        try:
            self._pid = os.posix_spawnp(
                words[0], [*words], environment, setsigdef=_RESTORED, setsigmask=mask
            )
        except OSError as error:
            self._status.cancel()
            raise NotStartedError(error.errno, error.strerror) from None
        _raise_descriptor_limit()  # Only now, so that the command does not inherit it.
        if awaited:
            threading.Thread(target=self._wait_for_signals, daemon=True).start()

    async def wait(self) -> int:
        """Gives its exit status, or minus the signal that ended it."""
        return await self._status

    def _wait_for_signals(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            while True:
                got = signal.sigwaitinfo(_FROM_TERMINAL)
                # A terminal's come from the kernel, whose codes are positive.
                self._loop.call_soon_threadsafe(self._forward, got.si_signo, got.si_code > 0)

    def _forward(self, number: int, is_from_terminal: bool | None) -> None:
        if self._status.done():
            return
        if is_from_terminal is None:
            is_from_terminal = number in _FROM_TERMINAL and _foreground_group() == os.getpgrp()
        with contextlib.suppress(OSError):
            # Some commands, such as `timeout`, move to a group of their own.
            if (is_from_terminal or number == signal.SIGCONT) and os.getpgid(
                self._pid
            ) == self._pid:
                os.killpg(self._pid, number)
            elif not is_from_terminal:
                os.kill(self._pid, number)

    def _reap(self) -> None:
        whom, more = (-1, _OF_THIS_THREAD) if sys.platform == "linux" else (self._pid, 0)
        while not self._status.done():
            pid, status = os.waitpid(whom, os.WNOHANG | os.WUNTRACED | more)
            if not pid:
                return
            if pid == self._pid and os.WIFSTOPPED(status):
                self._stop_too(os.WSTOPSIG(status))
            elif pid == self._pid:
                self._status.set_result(os.waitstatus_to_exitcode(status))

    def _stop_too(self, number: int) -> None:
        """A shell watches only this process, and takes the terminal back once that has stopped."""
        foreground, is_job_control = _foreground_group(), number != signal.SIGSTOP
        # Whoever else has stopped the command will continue only that, and it needs the proxy.
        if foreground is None or not (is_job_control or foreground in (os.getpgrp(), self._pid)):
            return
        # Unlike SIGSTOP, these do nothing where there is no shell to undo them.
        _suffer(number if is_job_control else signal.SIGTSTP)
        if foreground == self._pid and _foreground_group() == os.getpgrp():
            with contextlib.suppress(OSError), open("/dev/tty", "rb") as terminal:
                os.tcsetpgrp(terminal.fileno(), self._pid)


def block_terminal_signals() -> None:
    """Each other thread must call this, or it might take one in place of the thread that waits."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _FROM_TERMINAL)


def exit_as(status: int) -> int:
    """End this process by the signal that ended the command, if one did. Else give its status."""
    if status < 0 and os.getpid() != 1:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        _suffer(-status)
    return status if status >= 0 else 128 - status


def _suffer(number: int) -> None:
    """Have a signal's default action, whatever this process usually does with it."""
    handler = None if number == signal.SIGKILL else signal.signal(number, signal.SIG_DFL)
    # Raised before it is unblocked, or one that is pending from the terminal would stop it twice.
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_UNBLOCK, [number]))
    signal.signal(number, handler)


def _foreground_group() -> int | None:
    with contextlib.suppress(OSError), open("/dev/tty", "rb") as terminal:
        return os.tcgetpgrp(terminal.fileno())
    return None


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = (
            _WANTED_DESCRIPTORS
            if hard == resource.RLIM_INFINITY
            else min(hard, _WANTED_DESCRIPTORS)
        )
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))

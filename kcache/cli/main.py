"""The command's entry point: signals, and one line and an exit code for each kind of failure."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence

import kcache
from kcache.cli import caching
from kcache.cli.arguments import parse
from kcache.cli.output import Output
from kcache.cli.parser import ArgumentError

_EXIT_CODES = {
    "bad_arguments": 2,
    "pods_refused": 3,
    "evictions_refused": 3,
    "timeout": 4,
    "volumes_attached": 4,
    "workload_short": 4,
    "node_not_found": 5,
    "forbidden": 6,
    "interrupted": 130,
    "terminated": 143,
}
_CAUSES = {401: "forbidden", 403: "forbidden", 404: "node_not_found"}
# From this level on, kubectl logs each request.
_DEBUG_LEVEL = 6


def main(words: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's. Returns the exit code."""
    words = sys.argv[1:] if words is None else words
    if words and words[0] in caching.COMMANDS:
        return caching.main(words)
    try:
        arguments = parse(words)
    except (ArgumentError, kcache.ConfigurationError) as error:
        Output().complain(f"error: {error}")
        return _EXIT_CODES["bad_arguments"]
    output = Output(as_json=arguments.output == "json", dry_run=arguments.dry_run)
    for warning in arguments.preferences.warnings:
        output.warn(warning)
    try:
        with _logging(arguments.v, output):
            asyncio.run(_run(arguments, output))
    except (KeyboardInterrupt, asyncio.CancelledError) as stop:
        cause = "interrupted" if isinstance(stop, KeyboardInterrupt) else "terminated"
        output.fail(cause, f"{cause}; run the same command again to go on")
    except (kcache.ConfigurationError, ValueError) as error:
        output.fail("bad_arguments", str(error))
    except kcache.Error as error:
        status = error.status if isinstance(error, kcache.ApiError) else 0
        output.fail(_CAUSES.get(status, "request_failed"), str(error))
    if arguments.warnings_as_errors and output.server_warnings:
        output.fail("server_warnings", "the server sent warnings, and --warnings-as-errors is set")
    failure = output.finish()
    return 0 if failure is None else _EXIT_CODES.get(failure, 1)


class _WarningPrinter(logging.Handler):
    def __init__(self, output: Output) -> None:
        super().__init__(logging.WARNING)
        self._output = output

    def emit(self, record: logging.LogRecord) -> None:
        self._output.warn(record.getMessage())


@contextlib.contextmanager
def _logging(verbosity: int, output: Output) -> Iterator[None]:
    """Without -v, only the log's warnings about the kubeconfig are shown. Events say the rest."""
    logger, printer = logging.getLogger("kcache.config"), _WarningPrinter(output)
    if verbosity > 0:
        level = logging.DEBUG if verbosity >= _DEBUG_LEVEL else logging.INFO
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        logging.getLogger("kcache").setLevel(level)
    else:
        logger.addHandler(printer)
    logging.getLogger("kcache").addHandler(silence := logging.NullHandler())
    try:
        yield
    finally:
        logger.removeHandler(printer)
        logging.getLogger("kcache").removeHandler(silence)


async def _run(arguments: Namespace, output: Output) -> None:
    # Imported late, so that help and bad arguments do not wait for kubernetes-asyncio to load.
    from kcache.cli.commands import run

    # As for Ctrl-C: evictions in flight are dropped, and the terminal is restored.
    if task := asyncio.current_task():
        with contextlib.suppress(NotImplementedError):
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    await run(arguments, output)

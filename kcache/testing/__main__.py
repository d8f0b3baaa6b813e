"""Serves a fake Kubernetes apiserver on loopback until stopped."""

from __future__ import annotations

import argparse
import json
import signal
import sys
import threading
from pathlib import Path

from kcache.errors import Error
from kcache.testing.access import USERS, write_kubeconfig
from kcache.testing.apiserver.settings import RELEASES
from kcache.testing.server import FakeApiServer


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m kcache.testing", description=__doc__)
    add = parser.add_argument
    add("--kubeconfig", type=Path, required=True, metavar="PATH", help="written once ready")
    add("--port", type=int, default=0, help="default: any free one")
    add("--version", choices=RELEASES, default="1.34", help="the release to act as")
    add("--load", type=Path, action="append", default=[], metavar="PATH", help="manifests to apply")
    add("--simulate", action="store_true", help="run simulated kubelets and controllers")
    add(
        "--allow-unenforced",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="store webhooks and quotas, to no effect, rather than refuse them",
    )
    arguments = parser.parse_args()
    try:
        _serve(arguments)
    except (Error, OSError, OverflowError) as error:
        sys.exit(f"error: {error}")


def _serve(arguments: argparse.Namespace) -> None:
    path: Path = arguments.kubeconfig
    if not _is_replaceable(path):
        raise Error(f"{path} exists and is not a fake apiserver's kubeconfig; name another path")
    path.unlink(missing_ok=True)  # Its presence is the sign of readiness.
    path.parent.mkdir(parents=True, exist_ok=True)
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    with FakeApiServer(
        version=arguments.version, port=arguments.port, allow_unenforced=arguments.allow_unenforced
    ) as server:
        for source in arguments.load:
            server.objects.load(source)
        if arguments.simulate:
            server.simulate()
        write_kubeconfig(path, server.url, {user: user for user in USERS})
        try:
            print(f"Serving on {server.url}. export KUBECONFIG={path.absolute()}", flush=True)
            while not stopping.wait(1):
                server.requests.clear()  # Nobody can read the log, so it need not grow.
        finally:
            path.unlink(missing_ok=True)


def _is_replaceable(path: Path) -> bool:
    if not path.exists():
        return True
    if not path.is_file():
        return False
    if not (data := path.read_bytes()):
        return True
    try:
        return tuple(each["user"]["token"] for each in json.loads(data)["users"]) == USERS
    except (ValueError, LookupError, TypeError):
        return False


if __name__ == "__main__":
    main()

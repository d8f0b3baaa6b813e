"""The folder that the kcache processes of one OS user share, within one machine or pod."""

from __future__ import annotations

import contextlib
import os
import stat
import sys


def runtime_folder() -> str:
    """Make the folder if need be, and give its path. Raises OSError if there is no place for it."""
    if sys.platform == "win32":
        raise OSError("on Windows, kcache cannot tell what other processes write")
    # /dev/shm comes first, since every process finds it whatever its environment. It is writable
    # in a container with a read-only root, and the containers of a pod share it.
    usual = ["/dev/shm", os.environ.get("XDG_RUNTIME_DIR"), os.environ.get("TMPDIR"), "/tmp"]
    chosen = os.environ.get("KCACHE_RUNTIME_DIR")
    parents = [chosen] if chosen else [parent for parent in usual if parent]
    for parent in parents:
        folder = os.path.join(os.path.abspath(parent), f"kcache-{os.geteuid()}")
        with contextlib.suppress(OSError):
            os.makedirs(folder, mode=0o700, exist_ok=True)
            status = os.lstat(folder)
            if stat.S_ISDIR(status.st_mode) and is_private(status) and os.access(folder, os.W_OK):
                return folder
    raise OSError(
        f"cannot make a private folder in {' or '.join(parents)};"
        " set KCACHE_RUNTIME_DIR to a writable one"
    )


def is_private(status: os.stat_result) -> bool:
    """Whether only this user can write a file. A pod's `fsGroup` may let its group read it."""
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022

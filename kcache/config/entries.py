"""One entry of a kubeconfig, with checked access to its fields."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kcache.errors import ConfigurationError

# Far above any real kubeconfig, token or certificate; a wrong path must not fill the memory.
MAX_FILE_BYTES = 16 * 2**20

_LONE_SURROGATE = re.compile(r"[\ud800-\udfff]")


def read_file(path: str) -> bytes:
    """Raises OSError, whose `strerror` says why."""
    if "\0" in path:
        raise OSError(0, "the path holds a null character")
    with open(path, "rb") as file:
        # In two steps, since `read` allocates all that it is asked for, and tokens are read often.
        content = file.read(2**14)
        if len(content) == 2**14:
            content += file.read(MAX_FILE_BYTES)
    if len(content) > MAX_FILE_BYTES:
        raise OSError(0, f"it is larger than {MAX_FILE_BYTES // 2**20} MiB")
    return content


def is_content(path: str) -> bool:
    """Whether a file's content seems to stand where its path should, so must not be quoted."""
    longest_name = max(map(len, path.replace("\\", "/").split("/")))
    return "\n" in path or "{" in path[:1] or path.startswith("LS0tLS1") or longest_name > 255


@dataclass(frozen=True, repr=False)
class Entry:
    """A mapping in a kubeconfig, such as one user.

    Its errors name the file, the entry and the field, but never a value, which may be secret.
    """

    where: str
    fields: Mapping[str, Any]
    folder: str
    """What relative paths start from."""
    file: str | None = None
    """The path of the kubeconfig, if the entry came from one."""

    def error(self, problem: str) -> ConfigurationError:
        return ConfigurationError(f"{self.where}: {problem}")

    def has(self, name: str) -> bool:
        return self.fields.get(name) not in (None, "")

    def changed(self, fields: Mapping[str, Any]) -> Entry:
        return replace(self, fields={**self.fields, **fields})

    def text(self, name: str) -> str:
        return self._text(name, self.fields.get(name))

    def texts(self, name: str) -> list[str]:
        return [self._text(f"{name}[{at}]", item) for at, item in enumerate(self._list(name))]

    def flag(self, name: str) -> bool:
        value = self.fields.get(name)
        if value is not None and not isinstance(value, bool):
            raise self.error(f"{name} must be true or false, without quotes")
        return bool(value)

    def child(self, name: str) -> Entry:
        return self._child(name, self.fields.get(name))

    def children(self, name: str) -> list[Entry]:
        return [self._child(f"{name}[{at}]", item) for at, item in enumerate(self._list(name))]

    def path(self, name: str) -> str:
        path = self.text(name)
        if is_content(path):
            raise self.error(f"{name} must be a file's path, not its content")
        return os.path.normpath(os.path.join(self.folder, path)) if path else ""

    def read(self, name: str) -> bytes:
        """The content of the file that `name` points to, or of its twin `name-data`."""
        inline = f"{name}-data"
        if self.has(name) and self.has(inline):
            raise self.error(f"{name} and {inline} are both set; keep one")
        if self.has(name):
            try:
                return read_file(self.path(name))
            except OSError as error:
                problem = f"cannot read {name} {self.path(name)}: {error.strerror}"
                raise self.error(problem) from None
        try:
            return base64.b64decode("".join(self.text(inline).split()), validate=True)
        except ValueError:
            raise self.error(f"{inline} is not valid base64") from None

    def _text(self, name: str, value: Any) -> str:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if value is not None and not isinstance(value, str):
            advice = "; put it in quotes" if isinstance(value, int | float) else ""
            raise self.error(f"{name} must be text, not {type(value).__name__}{advice}")
        if value and not value.isascii() and _LONE_SURROGATE.search(value):
            raise self.error(f"{name} is not valid Unicode")
        return value or ""

    def _list(self, name: str) -> list[Any]:
        value = self.fields.get(name)
        if value is not None and not isinstance(value, list | tuple):
            raise self.error(f"{name} must be a list, not {type(value).__name__}")
        return list(value or ())

    def _child(self, name: str, value: Any) -> Entry:
        if value is not None and not isinstance(value, Mapping):
            raise self.error(f"{name} must be a mapping, not {type(value).__name__}")
        return Entry(f"{self.where}, {name}", value or {}, self.folder, self.file)

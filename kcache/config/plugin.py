"""Credential plugins: the programs that a kubeconfig names under `exec`."""

from __future__ import annotations

import base64
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NamedTuple

from kcache.config import process
from kcache.config.documents import parse_documents
from kcache.config.entries import Entry
from kcache.config.pem import PemFile, key_pair_problem
from kcache.config.sources import Credential, token_problem
from kcache.errors import ConfigurationError

_API_VERSIONS = ("client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1")
# client-go supplies a missing kind, but not a missing apiVersion.
_KINDS = ("ExecCredential", "", None)
_MODES = ("Never", "IfAvailable", "Always")
_CLUSTER_EXTENSION = "client.authentication.k8s.io/exec"


class PluginPolicy(NamedTuple):
    """The only plugins that may run, each by its path or by a name to look up in PATH."""

    where: str
    allowed: tuple[str, ...]

    def allows(self, program: str) -> bool:
        return program in map(_locate, self.allowed)


_policy = ContextVar[PluginPolicy | None]("plugin policy", default=None)


@contextmanager
def restricting_plugins(policy: PluginPolicy | None) -> Iterator[None]:
    """Configurations that are loaded in this block obey the policy."""
    token = _policy.set(policy)
    try:
        yield
    finally:
        _policy.reset(token)


class Plugin:
    """Runs one user's `exec` command, and checks what it prints."""

    def __init__(self, user: Entry, cluster: Entry, timeout: float) -> None:
        entry = user.child("exec")
        command = entry.text("command")
        if not command:
            raise entry.error("command is not set")
        self._where = f"{user.where}: the exec plugin {command!r}"
        # A bare name is looked up in PATH; any other path starts from the kubeconfig's folder.
        self._program = entry.path("command") if os.path.dirname(command) else command
        self._arguments = entry.texts("args")
        self._policy = _policy.get()
        self._variables = {item.text("name"): item.text("value") for item in entry.children("env")}
        if any(not name or "=" in name for name in self._variables):
            raise entry.error("each item of env needs a name, without '='")
        self._api_version = entry.text("apiVersion")
        if self._api_version not in _API_VERSIONS:
            raise entry.error(f"apiVersion must be {' or '.join(_API_VERSIONS)}")
        self._mode = entry.text("interactiveMode") or "IfAvailable"
        if self._mode not in _MODES:
            raise entry.error(f"interactiveMode must be one of {', '.join(_MODES)}")
        self._install_hint = entry.text("installHint").strip()
        self._spec = {"cluster": _describe(cluster)} if entry.flag("provideClusterInfo") else {}
        self._timeout = timeout

    def run(self) -> Credential:
        """Blocks until the plugin has ended."""
        finished = self._execute()
        if len(finished.output) > process.MAX_OUTPUT_BYTES:
            problem = f"printed more than {process.MAX_OUTPUT_BYTES // 2**20} MiB"
        elif finished.status is None:
            problem = f"did not finish within {self._timeout:g} s (plugin_timeout)"
        elif finished.status < 0:
            problem = f"was ended by signal {-finished.status}"
        elif finished.status > 0:
            problem = f"failed with exit status {finished.status}"
        else:
            return self._credential(finished.output)
        # A plugin may print a password, a token or a key when it fails. No filter finds them all.
        raise self._error(f"{problem}; its error output is shown only at a terminal")

    def _execute(self) -> process.Finished:
        interactive = self._mode != "Never" and process.is_terminal(0)
        if self._mode == "Always" and not interactive:
            raise self._error("has interactiveMode Always, but standard input is not a terminal")
        request = {
            "kind": "ExecCredential",
            "apiVersion": self._api_version,
            "spec": {**self._spec, "interactive": interactive},
        }
        environment = {**os.environ, **self._variables, "KUBERNETES_EXEC_INFO": json.dumps(request)}
        try:
            program = _locate(self._program)
            if program is None:
                raise FileNotFoundError
            if self._policy is not None and not self._policy.allows(program):
                raise self._error(f"is forbidden by credentialPluginPolicy in {self._policy.where}")
            command = [program, *self._arguments]
            return process.run(command, environment, interactive=interactive, timeout=self._timeout)
        except FileNotFoundError:
            place = f"at {self._program}" if os.path.dirname(self._program) else "in PATH"
            raise self._error(f"was not found {place}\n{self._install_hint}".strip()) from None
        except OSError as error:
            raise self._error(f"cannot be run: {error.strerror}") from None
        except ValueError:
            raise self._error("has a null character in its command, args or env") from None

    def _credential(self, output: bytes) -> Credential:
        document = None
        with suppress(ConfigurationError):
            document = next(parse_documents(output, self._where), None)
        if not isinstance(document, dict) or document.get("kind") not in _KINDS:
            raise self._error("did not print an ExecCredential in JSON or YAML, and nothing else")
        if document.get("apiVersion") != self._api_version:
            raise self._error(f"answered in another apiVersion than {self._api_version}")
        status = Entry(f"{self._where}, output", document, "").child("status")
        token = status.text("token").strip()
        certificate, key = status.text("clientCertificateData"), status.text("clientKeyData")
        if bool(certificate) != bool(key):
            raise status.error("clientCertificateData and clientKeyData must come together")
        if not token and not certificate:
            raise self._error("gave neither a token nor a certificate")
        if token and (problem := token_problem(token)):
            raise status.error(f"token {problem}")
        pair = PemFile(f"{certificate}\n{key}".encode()) if certificate else None
        if pair and (problem := key_pair_problem(pair, pair)):
            raise status.error(problem)
        return Credential(token, pair, _expiry(status))

    def _error(self, problem: str) -> ConfigurationError:
        return ConfigurationError(f"{self._where} {problem}")


def _locate(program: str) -> str | None:
    """As in kubectl, a name is looked up in our own PATH, whatever the plugin's `env` sets."""
    path = program if os.path.dirname(program) else shutil.which(program)
    return path and os.path.abspath(path)


def _expiry(status: Entry) -> float | None:
    text = status.text("expirationTimestamp")
    if not text:
        return None
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = None
    if moment is None or moment.tzinfo is None:
        raise status.error("expirationTimestamp is not a time like 2030-01-31T12:00:00Z")
    # Plugins in Go print the year 1 for "never set".
    return None if moment.year == 1 else moment.timestamp()


def _describe(cluster: Entry) -> dict[str, Any]:
    authority = base64.b64encode(cluster.read("certificate-authority")).decode()
    fields = {
        **{name: cluster.text(name) for name in ("server", "tls-server-name", "proxy-url")},
        **{n: cluster.flag(n) for n in ("insecure-skip-tls-verify", "disable-compression")},
        "certificate-authority-data": authority,
    }
    extensions = {
        item.text("name"): item.fields.get("extension") for item in cluster.children("extensions")
    }
    described = {name: value for name, value in fields.items() if value}
    return {**described, "config": extensions.get(_CLUSTER_EXTENSION)}

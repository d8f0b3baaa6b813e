"""kubectl's file of preferences: defaults for its flags, and which credential plugins may run."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from kcache.config.documents import parse_documents
from kcache.config.entries import Entry, read_file
from kcache.config.plugin import PluginPolicy
from kcache.errors import ConfigurationError

# Each version's names for the list of commands, and for a command's list of flags.
_VERSIONS = {
    "kubectl.config.k8s.io/v1beta1": ("defaults", "options"),
    "kubectl.config.k8s.io/v1alpha1": ("overrides", "flags"),
}
_POLICY, _ALLOWLIST = "credentialPluginPolicy", "credentialPluginAllowlist"


@dataclass(frozen=True, repr=False)  # No repr: a default may be a token.
class Preferences:
    """What a kuberc says about one command."""

    where: str = "kuberc"
    defaults: list[tuple[str, str]] = field(default_factory=list)
    """Flags without their dashes, and their values."""
    plugins: PluginPolicy | None = None
    warnings: list[str] = field(default_factory=list)


def load_preferences(path: str | None, command: str) -> Preferences:
    """Read the file that kubectl would, given this value of its flag --kuberc.

    kubectl goes on without a default file that it cannot read. Here that is an error, since the
    file may be one that makes drains dry runs.
    """
    variable = os.environ.get("KUBERC")
    if variable == "off" or os.environ.get("KUBECTL_KUBERC", "").lower() == "false":
        if path is not None:
            raise ConfigurationError("--kuberc is given, but KUBERC or KUBECTL_KUBERC turns it off")
        return Preferences()
    if path == "":
        raise ConfigurationError("--kuberc is empty")
    chosen = path or variable
    path = chosen or os.path.expanduser(os.path.join("~", ".kube", "kuberc"))
    where = f"kuberc {path}"
    try:
        content = read_file(path)
    except OSError as error:
        if not chosen and isinstance(error, FileNotFoundError | NotADirectoryError):
            return Preferences()
        raise ConfigurationError(f"cannot read {where}: {error.strerror}") from None
    documents = [each for each in parse_documents(content, where) if each is not None]
    for document in documents:
        entry = Entry(where, document if isinstance(document, dict) else {}, "")
        if entry.text("kind") == "Preference" and entry.text("apiVersion") in _VERSIONS:
            return _read(entry, command)
    if documents:
        raise ConfigurationError(f"{where} holds no Preference of {' or '.join(_VERSIONS)}")
    return Preferences()


def _read(document: Entry, command: str) -> Preferences:
    commands, flags = _VERSIONS[document.text("apiVersion")]
    known = ("apiVersion", "kind", "aliases", commands, _POLICY, _ALLOWLIST)
    warnings, defaults = _unknown_fields(document, *known), []
    for item in document.children(commands):
        warnings += _unknown_fields(item, "command", flags)
        if item.text("command").split()[:1] == [command]:
            for flag in item.children(flags):
                warnings += _unknown_fields(flag, "name", "default")
                if flag.text("name")[:1] in ("", "-"):
                    raise flag.error("name must be a flag's long name, without dashes")
                defaults.append((flag.text("name"), flag.text("default")))
    return Preferences(document.where, defaults, _plugin_policy(document), warnings)


def _plugin_policy(document: Entry) -> PluginPolicy | None:
    policy = document.text(_POLICY) or "AllowAll"
    if policy not in ("AllowAll", "DenyAll", "Allowlist"):
        raise document.error(f"{_POLICY} must be AllowAll, DenyAll or Allowlist")
    # Later releases of kubectl call an item's name its command.
    allowed = [item.text("command") or item.text("name") for item in document.children(_ALLOWLIST)]
    if (policy == "Allowlist") != bool(allowed) or not all(allowed):
        raise document.error(f"{_ALLOWLIST} must name commands if, and only if, it is the policy")
    return None if policy == "AllowAll" else PluginPolicy(document.where, tuple(allowed))


def _unknown_fields(entry: Entry, *known: str) -> list[str]:
    # The field is not quoted: a missing space makes a value, perhaps a token, part of its name.
    if entry.fields.keys() <= set(known):
        return []
    return [f"{entry.where}: ignoring a field that is none of {', '.join(known)}"]

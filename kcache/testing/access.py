"""How clients reach a test cluster, whether fake or real."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from kubernetes_asyncio.client import Configuration

ADMIN = "admin"
USERS = (ADMIN, "alice", "bob")


def make_configuration(url: str, token: str, authority: Path | None = None) -> Configuration:
    configuration = Configuration(host=url, api_key={"BearerToken": f"Bearer {token}"})
    configuration.ssl_ca_cert = str(authority) if authority else None
    # A proxy from the environment could not reach this machine's loopback.
    configuration.proxy = None
    return configuration


def write_kubeconfig(
    path: Path,
    url: str,
    tokens: Mapping[str, str],
    authority: Path | None = None,
    *,
    current: str = ADMIN,
) -> None:
    """Write a kubeconfig with a context per user. It appears whole, and only its owner reads it."""
    cluster = {"server": url} | ({"certificate-authority": str(authority)} if authority else {})
    users = {user: {"token": token} for user, token in tokens.items()}
    for user in users.keys() - {ADMIN} if authority is None else ():
        users[user]["as"] = user  # Over plain HTTP kubectl sends no token, but it impersonates.
    document = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": current,
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": name, "user": user} for name, user in users.items()],
        "contexts": [
            {"name": user, "context": {"cluster": "test", "user": user}} for user in tokens
        ],
    }
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "w") as file:
            json.dump(document, file, indent=2)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)

"""The `oidc` auth-provider: an ID token that the kubeconfig holds, renewed as kubectl renews it."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import shutil
import ssl
import tempfile
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote_plus, urlencode

from kcache.config.entries import MAX_FILE_BYTES, Entry, read_file
from kcache.config.kubeconfig import Kubeconfig
from kcache.config.proxies import basic_login, parse_url
from kcache.config.sources import Credential, token_problem
from kcache.errors import ConfigurationError
from kcache.util.log import get_logger

_log = get_logger(__name__)

# As in kubectl, a token that expires sooner than this is renewed.
_MARGIN_SECONDS = 10


class OidcProvider:
    """Gives one user's ID token, and gets a new one from the issuer when it runs out."""

    def __init__(self, user: Entry, timeout: float) -> None:
        provider = user.child("auth-provider")
        if provider.text("name") != "oidc":
            raise user.error(
                f"the auth-provider {provider.text('name')!r} is not supported, as kubectl has"
                " dropped it; use the exec plugin that replaces it (kubelogin for azure,"
                " gke-gcloud-auth-plugin for gcp)"
            )
        self._config = self._saved = provider.child("config")
        self._timeout = timeout
        for name in ("idp-issuer-url", "client-id"):
            if not self._config.text(name):
                raise self._config.error(f"{name} is not set")

    def fetch(self) -> Credential:
        """Blocks while it asks the issuer."""
        if self._is_due():
            self._adopt_saved_tokens()
        if self._is_due():
            self._renew()
        token = self._config.text("id-token").strip()
        if problem := token_problem(token):
            raise self._config.error(f"id-token {problem}")
        return Credential(token, expires=_expiry(token))

    def _is_due(self) -> bool:
        return (_expiry(self._config.text("id-token")) or 0) < time.time() + _MARGIN_SECONDS

    def _adopt_saved_tokens(self) -> None:
        """kubectl may have renewed the tokens meanwhile, and used up the old refresh token."""
        if self._saved.file is None:
            return
        with contextlib.suppress(ConfigurationError):
            for user in Kubeconfig(self._saved.file).entries["user"].values():
                config = user.child("auth-provider").child("config")
                if config.where == self._saved.where and config.fields != self._saved.fields:
                    self._config = self._saved = config

    def _renew(self) -> None:
        config = self._config
        if not config.text("refresh-token"):
            raise config.error("id-token is missing or expired, and there is no refresh-token")
        issuer = config.text("idp-issuer-url").rstrip("/")
        endpoint = self._ask(f"{issuer}/.well-known/openid-configuration").text("token_endpoint")
        form = {"grant_type": "refresh_token", "refresh_token": config.text("refresh-token")}
        client, secret = config.text("client-id"), config.text("client-secret")
        # Issuers differ in where they take the client's login, and kubectl tries both too.
        try:
            reply = self._ask(endpoint, form, basic_login(quote_plus(client), quote_plus(secret)))
        except ConfigurationError:
            login = {"client_id": client} | ({"client_secret": secret} if secret else {})
            reply = self._ask(endpoint, form | login)
        if not reply.text("id_token"):
            raise config.error("the issuer gave no id_token; log in again with the scope openid")
        tokens = {
            "id-token": reply.text("id_token"),
            "refresh-token": reply.text("refresh_token") or config.text("refresh-token"),
        }
        self._config = config.changed(tokens)
        try:
            self._save(tokens)
        except OSError as error:
            _log.warning("cannot save the renewed tokens", entry=config.where, cause=error.strerror)

    def _ask(self, url: str, form: dict[str, str] | None = None, login: str | None = None) -> Entry:
        # Imported here, as it takes longer than all the rest of this package.
        import urllib.request

        config = self._config
        authority = config.read("idp-certificate-authority").decode(errors="replace")
        try:
            request = urllib.request.Request(
                parse_url(url).geturl(), urlencode(form).encode() if form else None
            )
            if login:
                request.add_unredirected_header("Authorization", login)
            tls = ssl.create_default_context(cadata=authority or None)
            tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            with urllib.request.urlopen(request, timeout=self._timeout, context=tls) as response:
                document = json.loads(response.read(MAX_FILE_BYTES))
            return Entry(config.where, {"reply": document}, "").child("reply")
        except urllib.error.HTTPError as error:
            error.close()
            cause = f"it answered {error.code}" + ("; log in again" if error.code < 500 else "")
        except json.JSONDecodeError:
            cause = "its reply is not JSON"
        except ValueError:
            cause = "its URL or its reply is malformed"
        except OSError as error:
            cause = str(getattr(error, "reason", error))
        # Outside the handlers, so as not to chain an error that holds the tokens.
        raise config.error(f"cannot renew id-token with the issuer: {cause}")

    def _save(self, tokens: dict[str, str]) -> None:
        """An issuer may accept each refresh token only once, so kubectl needs the new one.

        Only the tokens' own text is replaced, which keeps the file's comments and layout.
        """
        if self._saved.file is None:
            return
        changes = {name: new for name, new in tokens.items() if self._saved.text(name)}
        with _locked(self._saved.file):
            path = os.path.realpath(self._saved.file)
            content = read_file(path)
            for name, new in changes.items():
                old = self._saved.text(name).encode()
                # Other users of the file may share the login, but nothing else may be touched.
                if not 0 < content.count(old) <= content.count(name.encode()):
                    raise OSError(0, f"{name} cannot be found in the file")
                content = content.replace(old, new.encode())
            _replace(path, content)
        self._saved = self._saved.changed(changes)


def _expiry(token: str) -> float | None:
    """The `exp` claim of a JWT. It is the server that checks the signature."""
    claims: Any
    try:
        claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
        return float(claims["exp"])
    except (ValueError, LookupError, TypeError):
        return None


@contextlib.contextmanager
def _locked(path: str) -> Iterator[None]:
    """Hold the lock that kubectl takes before it writes a kubeconfig."""
    with open(f"{path}.lock", "x"):
        pass
    try:
        yield
    finally:
        os.unlink(f"{path}.lock")


def _replace(path: str, content: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    with tempfile.TemporaryDirectory(dir=os.path.dirname(path)) as folder:
        draft = os.path.join(folder, "kubeconfig")
        with open(draft, "wb") as file:
            file.write(content)
        shutil.copymode(path, draft)
        os.replace(draft, path)

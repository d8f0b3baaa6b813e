"""Bad configurations get an error that names the place and the cause, and quotes no secret."""

import base64
import contextlib
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kcache import ConfigurationError, load_configuration
from tests.config.support import (
    EXEC_V1,
    SECRET,
    encoded,
    kubeconfig,
    whole_report,
    write,
)

GARBAGE = base64.b64encode(SECRET.encode()).decode()


def exec_user(**fields):
    return kubeconfig(user={"exec": {"apiVersion": EXEC_V1, "command": "absent-plugin", **fields}})


CASES = [
    (f"users:\n- name: a\n  user:\n    token: {SECRET}: x\n", "not valid YAML at line 4"),
    (f"token: *{SECRET}\n", "not valid YAML at line 1"),
    (f"token: !{SECRET} x\n", "not valid YAML"),
    (f"token: !!int {SECRET}\n", "not valid YAML"),
    (f"token: !!bool {SECRET}\n", "not valid YAML"),
    (f"token: {SECRET}\x01\n", "not valid YAML: byte 25 is a control character, or not UTF-8"),
    ("users:\n\t- name: a\n", "not valid YAML at line 2, column 1: found character"),
    (GARBAGE, "base64"),
    ({"kind": "Secret", "data": SECRET}, "not a kubeconfig"),
    ({"users": {"token": SECRET}}, "users must be a list"),
    ({"users": [SECRET]}, r"users\[0\] must be a mapping"),
    ({"users": [{"name": "a"}, {"name": "a"}]}, "two users are named 'a'"),
    (kubeconfig() | {"current-context": ""}, "no current-context .* contexts are 'main'"),
    (kubeconfig() | {"current-context": "gone"}, "no context 'gone' .* contexts are 'main'"),
    (kubeconfig(context={"cluster": "gone"}), "context 'main': there is no cluster 'gone'"),
    (kubeconfig(context={"user": "gone"}), "context 'main': there is no user 'gone'"),
    (kubeconfig(context={"cluster": ""}), "context 'main': cluster is not set"),
    (kubeconfig(context={"namespace": 7}), "namespace must be text.*quotes"),
    (kubeconfig({"server": ""}), "cluster 'main': server is not set"),
    (kubeconfig({"server": "ftp://localhost"}), "server must be a URL"),
    (kubeconfig({"server": f"https://h.invalid:{SECRET}"}), "server must be a URL"),
    (kubeconfig({"server": f"https://a:{SECRET}@h.invalid"}), "must not hold a user name"),
    (kubeconfig({"proxy-url": f"socks4://a:{SECRET}@h.invalid"}), "SOCKS"),
    (kubeconfig({"insecure-skip-tls-verify": "false"}), "must be true or false"),
    (kubeconfig({"insecure-skip-tls-verify": True, "certificate-authority": "a"}), "both set"),
    (kubeconfig({"certificate-authority": "a", "certificate-authority-data": "YQ=="}), "both set"),
    (kubeconfig({"certificate-authority": "gone"}), "cannot read certificate-authority /.*/gone"),
    (kubeconfig({"certificate-authority-data": "DATA+OMITTED"}), "no valid certificate"),
    (kubeconfig({"certificate-authority-data": "-----BEGIN"}), "not valid base64"),
    (kubeconfig(user={"token": f"{SECRET}\nX: y"}), "user 'main': token holds a line break"),
    (kubeconfig(user={"token": " "}), "token is empty"),
    (kubeconfig(user={"token": [SECRET]}), "token must be text"),
    (kubeconfig(user={"token": SECRET, "password": SECRET}), "both set"),
    (kubeconfig(user={"tokenFile": "gone"}), "cannot read the token file /.*/gone"),
    (kubeconfig(user={"tokenFile": SECRET * 20}), "path, not its content"),
    (kubeconfig(user={"client-key-data": GARBAGE}), "must come together"),
    (kubeconfig(user={"client-certificate-data": "YQ==", "client-key": f"-\n{SECRET}"}), "content"),
    (kubeconfig(user={"client-certificate-data": "YQ==", "client-key-data": GARBAGE}), "PEM"),
    (kubeconfig(user={"as-groups": ["g"]}), "needs a user"),
    (kubeconfig(user={"as": "a", "as-groups": "g"}), "as-groups must be a list"),
    (kubeconfig(user={"as": "a\r\nX: y"}), "control character"),
    (
        kubeconfig(user={"auth-provider": {"name": "azure", "config": {"token": SECRET}}}),
        "auth-provider 'azure' is not supported.*kubelogin",
    ),
    (
        kubeconfig(user={"auth-provider": {"name": "oidc", "config": {"id-token": SECRET}}}),
        "auth-provider, config: idp-issuer-url is not set",
    ),
    (exec_user(command=""), "exec: command is not set"),
    (exec_user(apiVersion="client.authentication.k8s.io/v1alpha1"), "apiVersion must be"),
    (exec_user(interactiveMode="Sometimes"), "interactiveMode must be"),
    (exec_user(interactiveMode="Always"), "not a terminal"),
    (exec_user(env=[{"value": SECRET}]), "needs a name"),
    (exec_user(command="true", args=[f"{SECRET}\0"]), "null character"),
    (exec_user(args=[SECRET], installHint="Ask for it."), "not found in PATH\nAsk for it."),
    (exec_user(command="./config"), "cannot be run: Permission denied"),
]


@pytest.mark.parametrize(("document", "message"), CASES, ids=[case[1] for case in CASES])
async def test_refusal(tmp_path, document, message):
    path = write(tmp_path / "config", document)
    with pytest.raises(ConfigurationError, match=message) as caught:
        await load_configuration(path)
    assert str(path) in str(caught.value)
    assert SECRET not in whole_report(caught.value)
    assert GARBAGE not in whole_report(caught.value)


@pytest.mark.parametrize("text", [f"users:\n- token: {SECRET}", f'{{"token": "{SECRET}"}}'])
async def test_content_in_place_of_a_path_is_not_quoted(monkeypatch, text):
    monkeypatch.setenv("KUBECONFIG", text)
    for source in (text, None):
        with pytest.raises(ConfigurationError, match="in place of its path") as caught:
            await load_configuration(source)
        assert SECRET not in whole_report(caught.value)


async def test_unreadable_files(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path))
    with pytest.raises(ConfigurationError, match="Is a directory"):
        await load_configuration()
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(17 * 2**20)
    with pytest.raises(ConfigurationError, match="larger than 16 MiB"):
        await load_configuration(tmp_path / "huge")


@pytest.fixture
def encrypted_key(authority, tmp_path):
    command = ["openssl", "pkey", "-aes128", "-passout", "pass:word", "-out", tmp_path / "key"]
    subprocess.run([*command, "-in", authority.issue("carol")[1]], check=True)
    return tmp_path / "key"


async def test_keys_that_cannot_be_used(authority, encrypted_key):
    user = {"client-certificate-data": encoded(authority.issue("carol")[0])}
    for key, message in (
        (authority.issue("dave")[1], "does not belong"),
        (encrypted_key, "is encrypted"),
    ):
        with pytest.raises(ConfigurationError, match=message):
            await load_configuration(kubeconfig(user=user | {"client-key": key}))


async def test_wrong_arguments():
    with pytest.raises(TypeError, match="path or a dict, not list"):
        await load_configuration(["a"])
    with pytest.raises(ValueError, match="plugin_timeout"):
        await load_configuration(kubeconfig(), plugin_timeout=0)
    with pytest.raises(ConfigurationError, match="token is empty"):
        await load_configuration(kubeconfig(), token="")


_TEXT = st.text(st.characters(exclude_characters="/"), max_size=8) | st.just("\ud800")
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | _TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_TEXT, inner, max_size=2),
    max_leaves=4,
)
_CLUSTER = "server proxy-url tls-server-name certificate-authority certificate-authority-data"
_USER = "token tokenFile username password as as-groups as-uid as-user-extra auth-provider exec"


def _fields(names):
    return st.dictionaries(st.sampled_from(names.split()), _VALUES, max_size=2)


@settings(max_examples=200)
@given(cluster=_fields(_CLUSTER), user=_fields(_USER))
async def test_any_value_loads_or_is_refused_clearly(tmp_path, cluster, user):
    with contextlib.suppress(ConfigurationError):
        loaded = await load_configuration(write(tmp_path / "config", kubeconfig(cluster, user)))
        assert loaded.host.startswith("https://")

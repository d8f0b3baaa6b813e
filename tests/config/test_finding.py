"""Which cluster, user and namespace are chosen."""

import json
import os

import pytest
import yaml

from kcache import ConfigurationError, load_configuration
from kcache.config.kubeconfig import kubeconfig_contexts
from tests.config.support import (
    SERVER,
    credential_headers,
    encoded,
    impersonation_headers,
    kubeconfig,
    write,
)


def named(name, **context):
    return kubeconfig({"server": f"https://{name}.invalid"}, {"token": name}, context, name)


async def authorization(configuration):
    return (await credential_headers(configuration)).get("authorization")


async def test_each_place_is_tried_in_turn(tmp_path, monkeypatch, pod):
    explicit = write(tmp_path / "explicit", named("explicit"))
    monkeypatch.setenv("KUBECONFIG", str(write(tmp_path / "listed", named("listed"))))
    home = write(tmp_path / "home/.kube/config", named("home"))
    assert (await load_configuration(explicit)).host == "https://explicit.invalid"
    assert (await load_configuration("~/.kube/config")).host == "https://home.invalid"
    assert (await load_configuration()).host == "https://listed.invalid"
    monkeypatch.setenv("KUBECONFIG", "")
    assert (await load_configuration()).host == "https://home.invalid"
    home.unlink()
    in_pod = await load_configuration()
    assert (in_pod.host, in_pod.context) == ("https://127.0.0.1:2", None)
    assert (in_pod.namespace, in_pod.ssl_ca_cert) == ("pod-namespace", str(pod / "ca.crt"))
    assert await authorization(in_pod) == "Bearer account-token"


async def test_files_merge_and_the_first_to_say_a_thing_wins(tmp_path, monkeypatch):
    first = {"current-context": "", "users": [{"name": "b", "user": {"tokenFile": "token"}}]}
    write(tmp_path / "one/token", "from-first\n")
    paths = [
        "",
        tmp_path / "missing",
        write(tmp_path / "empty", ""),
        write(tmp_path / "one/config", first),
        write(tmp_path / "two/config", named("b", namespace="shop")),
        "",
        write(tmp_path / "three/config", named("c")),
        tmp_path / "two/config",
    ]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, paths)))
    loaded = await load_configuration()
    assert (loaded.context, loaded.host, loaded.namespace) == ("b", "https://b.invalid", "shop")
    assert await authorization(loaded) == "Bearer from-first"
    other = await load_configuration(context="c")
    assert (other.host, other.namespace) == ("https://c.invalid", "default")
    assert kubeconfig_contexts() == ["b", "c"]


async def test_missing_listed_files_do_not_select_the_home_file(tmp_path):
    write(tmp_path / "home/.kube/config", named("home"))
    with pytest.raises(ConfigurationError, match=r"does not exist.*KUBERNETES_SERVICE_HOST"):
        await load_configuration()
    assert kubeconfig_contexts() == []


async def test_relative_paths_start_from_their_own_file(tmp_path, monkeypatch, authority):
    certificate, key = authority.issue("carol")
    for name, source in (("ca", authority.certificate), ("crt", certificate), ("key", key)):
        write(tmp_path / "certs" / name, source.read_text())
    user = {"client-certificate": "../certs/crt", "client-key": "../certs/key"}
    write(tmp_path / "kube/config", kubeconfig({"certificate-authority": "../certs/ca"}, user))
    monkeypatch.chdir(tmp_path)
    loaded = await load_configuration("kube/config")
    paths = [loaded.ssl_ca_cert, loaded.cert_file, loaded.key_file]
    assert paths == [str(tmp_path / "certs" / name) for name in ("ca", "crt", "key")]
    overridden = await load_configuration("kube/config", certificate_authority="certs/crt")
    assert overridden.ssl_ca_cert == str(tmp_path / "certs/crt")


async def test_what_was_asked_for_is_never_replaced_by_the_service_account(tmp_path, pod):
    for source, options in [
        (tmp_path / "missing", {}),
        (write(tmp_path / "empty", ""), {}),
        ({}, {}),
        ("", {}),
        (None, {"context": "production"}),
        (None, {"context": ""}),
        (None, {"server": ""}),
    ]:
        with pytest.raises(ConfigurationError):
            await load_configuration(source, **options)
    assert await authorization(await load_configuration(server=SERVER)) is None


async def test_service_account_variations(tmp_path, monkeypatch, pod):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "::1")
    monkeypatch.setenv("POD_NAMESPACE", "downward")
    loaded = await load_configuration()
    assert (loaded.host, loaded.namespace) == ("https://[::1]:2", "downward")
    contexts = [{"name": "x", "context": {"namespace": "chosen"}}]
    only_namespace = write(tmp_path / "config", {"current-context": "x", "contexts": contexts})
    monkeypatch.setenv("KUBECONFIG", str(only_namespace))
    assert (await load_configuration()).namespace == "chosen"
    (pod / "token").unlink()
    with pytest.raises(ConfigurationError, match=r"service account: cannot read the token file"):
        await load_configuration()


async def test_overrides_replace_what_would_conflict_with_them(authority):
    certificate, key = authority.issue("carol")
    document = kubeconfig(
        {"certificate-authority-data": encoded(authority.certificate), "tls-server-name": "old"},
        {"client-certificate": certificate, "client-key": key, "as": "a", "as-groups": ["g"]},
    )
    before = repr(document)
    loaded = await load_configuration(
        document,
        server="https://other.invalid/prefix/",
        insecure_skip_tls_verify=True,
        token="given",
        namespace="shop",
        proxy_url="http://proxy.invalid:3128",
    )
    assert (loaded.host, loaded.namespace) == ("https://other.invalid/prefix", "shop")
    assert (loaded.verify_ssl, loaded.ssl_ca_cert, loaded.tls_server_name) == (False, None, None)
    assert (loaded.cert_file, loaded.proxy) == (None, "http://proxy.invalid:3128")
    assert await authorization(loaded) == "Bearer given"
    assert impersonation_headers(loaded) == (("Impersonate-User", "a"), ("Impersonate-Group", "g"))
    as_other = await load_configuration(document, impersonate_user="b")
    assert dict(impersonation_headers(as_other)) == {
        "Impersonate-User": "b",
        "Impersonate-Group": "g",
    }
    as_other = await load_configuration(document, impersonate_user="b", impersonate_groups=[])
    assert impersonation_headers(as_other) == (("Impersonate-User", "b"),)
    assert repr(document) == before


async def test_a_token_file_wins_over_a_token_while_it_can_be_read(tmp_path):
    loaded = await load_configuration(
        kubeconfig(user={"token": "inline", "tokenFile": tmp_path / "token"})
    )
    assert await authorization(loaded) == "Bearer inline"
    write(tmp_path / "token", "from-file")
    assert await authorization(loaded) == "Bearer from-file"


async def test_a_token_file_wins_over_a_token_argument_too(tmp_path, caplog):
    document = kubeconfig(user={"tokenFile": tmp_path / "token"})
    assert await authorization(await load_configuration(document, token="given")) == "Bearer given"
    write(tmp_path / "token", "filed")
    assert await authorization(await load_configuration(document, token="given")) == "Bearer filed"
    assert "tokenFile wins" in caplog.text


async def test_a_token_argument_wins_over_the_service_account(pod):
    assert await authorization(await load_configuration(token="given")) == "Bearer given"


async def test_an_entry_that_nothing_is_needed_from_may_be_missing():
    no_user, no_cluster = kubeconfig() | {"users": []}, kubeconfig() | {"clusters": []}
    assert await authorization(await load_configuration(no_user, token="t")) == "Bearer t"
    assert (await load_configuration(no_cluster, server="https://a.invalid")).context == "main"
    plain = kubeconfig({"server": "localhost:8001"}) | {"users": []}
    assert (await load_configuration(plain)).host == "http://localhost:8001"


async def test_a_stray_key_beside_a_token_is_ignored():
    loaded = await load_configuration(kubeconfig(user={"token": "t", "client-key": "gone"}))
    assert (await authorization(loaded), loaded.key_file) == ("Bearer t", None)


async def test_basic_authentication():
    loaded = await load_configuration(kubeconfig(user={"username": "a", "password": "b"}))
    assert await authorization(loaded) == "Basic YTpi"


@pytest.mark.parametrize(
    ("server", "direct"),
    [("10.96.0.1", True), ("11.0.0.1", False), ("localhost", True), ("api.invalid", False)],
)
async def test_loopback_and_no_proxy_ranges_bypass_the_proxy(monkeypatch, server, direct):
    monkeypatch.setenv("NO_PROXY", ".svc, 10.0.0.0/8")
    loaded = await load_configuration({}, server=f"https://{server}")
    assert getattr(loaded, "trust_env", True) is not direct


@pytest.mark.parametrize(
    ("fields", "are_sent"),
    [
        ({"server": "http://127.0.0.1:1"}, True),
        ({"server": "http://[::1]:1", "proxy-url": "http://localhost:2"}, True),
        ({"server": "https://api.invalid", "proxy-url": "http://proxy.invalid"}, True),
        ({"server": "http://api.invalid"}, False),
        ({"server": "HTTP://localhost.invalid"}, False),
        ({"server": "api.invalid:8080"}, False),
        ({"server": "http://127.0.0.1:1", "proxy-url": "http://proxy.invalid"}, False),
    ],
)
async def test_credentials_do_not_leave_the_machine_unencrypted(
    tmp_path, plugin, caplog, fields, are_sent
):
    token_file = write(tmp_path / "token", "t")
    users = [{"token": "t"}, {"tokenFile": token_file}, {"username": "a"}, plugin.user()]
    loaded = [await load_configuration(kubeconfig(fields, user)) for user in users]
    loaded.append(await load_configuration(kubeconfig(fields), token="t"))
    assert [bool(await credential_headers(each)) for each in loaded] == [are_sent] * 5
    assert (plugin.runs, "unencrypted" in caplog.text) == (int(are_sent), not are_sent)


async def test_a_misspelled_field_draws_a_warning(caplog):
    await load_configuration(kubeconfig(user={"token-file": "a", "vendor-note": "b"}))
    assert [record.kcache["meant"] for record in caplog.records] == ["tokenFile"]


_DOCUMENT = named("a", namespace="2024-01-31")
_YAML = yaml.safe_dump(_DOCUMENT).replace("'", "")


@pytest.mark.parametrize(
    "content",
    [
        _YAML.encode(),
        _YAML.replace("\n", "\r\n").encode("utf-8-sig"),
        _YAML.encode("utf-16"),
        f"---\n# A comment.\n{_YAML}preferences: {{}}\nunknown: =\n---\n".encode(),
        json.dumps(_DOCUMENT, indent="\t").encode(),
        json.dumps(_DOCUMENT).encode("utf-16"),
    ],
    ids=["plain", "windows", "utf-16", "decorated", "json-tabs", "json-utf-16"],
)
async def test_ways_of_saving_a_file(tmp_path, content):
    (tmp_path / "config").write_bytes(content)
    loaded = await load_configuration(tmp_path / "config")
    assert (loaded.host, loaded.namespace) == ("https://a.invalid", "2024-01-31")
    assert await authorization(loaded) == "Bearer a"


async def test_a_cluster_and_a_user_can_be_picked_by_name():
    document = kubeconfig(user={"token": "first"}, context={"namespace": "shop"})
    document["clusters"].append({"name": "other", "cluster": {"server": "https://127.0.0.1:2"}})
    document["users"].append({"name": "other", "user": {"token": "second"}})
    for current, namespace in (("main", "shop"), ("", "default")):
        document["current-context"] = current
        loaded = await load_configuration(document, cluster="other", user="other")
        assert (loaded.host, loaded.namespace) == ("https://127.0.0.1:2", namespace)
        assert await credential_headers(loaded) == {"authorization": "Bearer second"}
    with pytest.raises(ConfigurationError, match=r"there is no user 'odd'.*'main', 'other'"):
        await load_configuration(document, cluster="other", user="odd")


async def test_a_user_by_name_is_never_replaced_by_the_service_account(pod):
    with pytest.raises(ConfigurationError, match="no context was found"):
        await load_configuration(user="other")


async def test_a_certificate_and_a_uid_can_be_given(authority, tmp_path, monkeypatch):
    old = zip(("client-certificate-data", "client-key-data"), authority.issue("carol"), strict=True)
    path = write(tmp_path / "config", kubeconfig(user={name: encoded(file) for name, file in old}))
    certificate, key = authority.issue("dave")
    monkeypatch.chdir(certificate.parent)
    loaded = await load_configuration(
        path,
        client_certificate=certificate.name,
        client_key=key,
        impersonate_user="ann",
        impersonate_uid="7",
    )
    assert (loaded.cert_file, loaded.key_file) == (str(certificate), str(key))
    assert impersonation_headers(loaded) == (("Impersonate-User", "ann"), ("Impersonate-Uid", "7"))

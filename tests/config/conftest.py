import pytest

from tests.config.support import Authority, Clock, ScriptedPlugin, Witness, write


@pytest.fixture(autouse=True)
def _own_surroundings(monkeypatch, tmp_path):
    """No test finds the developer's home or proxy, or the service account of a pod it runs in."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("HTTPS_PROXY", "HTTP_PROXY", "WSS_PROXY", "WS_PROXY", "NO_PROXY", "POD_NAMESPACE"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.lower(), raising=False)
    stock = "kubernetes_asyncio.config.incluster_config"
    monkeypatch.setattr(f"{stock}.SERVICE_TOKEN_FILENAME", str(tmp_path / "account/token"))
    monkeypatch.setattr(f"{stock}.SERVICE_CERT_FILENAME", str(tmp_path / "account/ca.crt"))
    monkeypatch.setattr("kcache.config.process.is_terminal", lambda _: False)


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture
async def witness(authority):
    async with Witness(authority) as server:
        yield server


@pytest.fixture
def plugin(tmp_path):
    return ScriptedPlugin(tmp_path / "bin")


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr("kcache.config.sources.time", clock)
    return clock


@pytest.fixture
def pod(monkeypatch, tmp_path, authority):
    """Make this process look like a pod. Returns the service account's folder."""
    folder = tmp_path / "account"
    write(folder / "token", "account-token")
    write(folder / "namespace", "pod-namespace")
    write(folder / "ca.crt", authority.certificate.read_text())
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "2")
    return folder

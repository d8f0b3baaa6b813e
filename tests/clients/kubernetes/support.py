import time

from kubernetes import __version__, client

VERSION = int(__version__.partition(".")[0])


def configuration_of(server, token="admin"):
    configuration = client.Configuration(host=server.url)
    configuration.proxy = None
    set_token(configuration, token)
    return configuration


def set_token(configuration, token):
    # The name of the key changed in version 36.
    configuration.api_key = dict.fromkeys(["BearerToken", "authorization"], f"Bearer {token}")


def until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def read(api, name="a", **options):
    return client.CoreV1Api(api).read_namespaced_config_map(name, "default", **options)


def change(server, value, name="a"):
    """As another process would."""
    server.objects.patch("configmaps", name, "default", body={"data": {"v": str(value)}})


def close_pools(manager):
    """Close the idle connections now. urllib3 2 would leave that to the garbage collector."""
    for key in manager.pools.keys():  # noqa: SIM118 (it cannot be iterated over)
        manager.pools[key].close()
    manager.clear()

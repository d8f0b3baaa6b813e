from types import SimpleNamespace

import pytest
from kubernetes_asyncio.client import V1ConfigMap

from tests.support import (  # noqa: F401
    Replay,
    config_map,
    connect,
    identities,
    other,
    patient,
    proxy,
    quick,
    stock,
    until,
)


@pytest.fixture
def follow(connect, proxy, other, namespace):  # noqa: F811
    async def follow(**options):
        """An informer that has synced and is watching."""
        api = connect(cache=None, **options)
        informer = api.informer(V1ConfigMap, namespace=namespace)
        replay = Replay(informer)
        await replay.subscription.wait_idle()
        await other.create_namespaced_config_map(namespace, config_map("watched"))
        await until(lambda: "watched" in replay.objects)
        replay.events.clear()
        replay.errors.clear()

        async def converges():
            expected = identities((await other.list_namespaced_config_map(namespace)).items)
            await until(lambda: replay.objects == expected and informer.fresh)
            assert identities(informer.list()) == expected
            assert not replay.faults

        def health():
            return informer.statistics()[0]

        return SimpleNamespace(**locals())

    return follow

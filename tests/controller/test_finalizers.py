import pytest
from kubernetes_asyncio import client

from kcache.controller import add_finalizer, finalize, read, remove_finalizer
from tests.controller.support import Calls, manifest, writes

MINE, THEIRS = "example.com/mine", "example.com/theirs"


@pytest.fixture
async def item(api, namespace):
    core = client.CoreV1Api(api)
    return await core.create_namespaced_config_map(namespace, manifest("a", namespace))


@pytest.mark.parametrize("raw", [False, True])
async def test_an_object_goes_only_after_its_cleanup_succeeds(api, namespace, item, raw):
    async def reconcile(cleanup):
        return await finalize(api, await read(api, "cm", "a", namespace, raw=raw), MINE, cleanup)

    async def fail(_):
        raise OSError

    cleanup = Calls()
    assert [await reconcile(cleanup), await reconcile(cleanup), writes(api)] == [False, False, 2]
    await client.CoreV1Api(api).delete_namespaced_config_map("a", namespace)
    with pytest.raises(OSError):
        await reconcile(fail)
    assert await reconcile(cleanup)
    assert (len(cleanup.keys), await read(api, "cm", "a", namespace)) == (1, None)


async def test_a_stale_copy_loses_no_other_finalizer(api, namespace, item):
    await add_finalizer(api, item, THEIRS)
    await add_finalizer(api, item, MINE)
    both = await read(api, "cm", "a", namespace)
    assert both.metadata.finalizers == [THEIRS, MINE]
    await remove_finalizer(api, both, THEIRS)
    await remove_finalizer(api, both, MINE)
    assert not (await read(api, "cm", "a", namespace)).metadata.finalizers


@pytest.mark.parametrize("replaced", [False, True])
async def test_an_object_that_is_gone_is_not_mistaken_for_its_successor(
    api, namespace, item, replaced
):
    core = client.CoreV1Api(api)
    await core.delete_namespaced_config_map("a", namespace)
    if replaced:
        await core.create_namespaced_config_map(
            namespace, manifest("a", namespace, finalizers=[MINE])
        )
    with pytest.raises(client.ApiException, match="is gone"):
        await add_finalizer(api, item, MINE)
    item.metadata.finalizers = [MINE]
    await remove_finalizer(api, item, MINE)
    found = await read(api, "cm", "a", namespace)
    assert found.metadata.finalizers == [MINE] if replaced else found is None

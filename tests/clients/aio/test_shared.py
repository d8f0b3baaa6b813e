import kcache


async def test_each_async_librarys_client_can_be_shared(library, cluster):
    def factory():
        return library.caching_class(library.configuration(cluster.configuration), cache=None)

    async with kcache.shared("key", factory, linger=0) as api:
        async with kcache.shared("key", factory) as same, same:
            assert same is api
        assert (await library.face(api).read_namespace("default")).metadata.name == "default"
    assert api.rest_client.pool_manager.closed

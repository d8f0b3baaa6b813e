"""What a user's type checker must see. `make test-package` runs mypy on this, against the wheel."""

from typing import Any, assert_type

from kubernetes_asyncio.client import CoreV1Api, V1Pod

import kcache


async def use() -> None:
    async with kcache.ApiClient(cache=[V1Pod, kcache.Cached("secrets", namespace="a")]) as api:
        CoreV1Api(api)
        pods = await api.lister(V1Pod, namespace="a")
        assert_type(pods.get("a"), V1Pod | None)
        assert_type(pods.list(), list[V1Pod])
        assert_type(pods.by_key["a/b"], V1Pod)
        assert_type((await api.lister(V1Pod, raw=True)).list(), list[dict[str, Any]])
        assert_type(await api.lister("widgets.example.com"), kcache.Lister[Any])
        async for event in api.informer(V1Pod).events():
            assert_type(event.object, V1Pod)

"""What a user's type checker must see. `make test-package` runs mypy on this, against the wheel."""

from typing import Any, assert_type

from kubernetes_asyncio.client import CoreV1Api, V1Pod

import kcache
from kcache.controller import Controller, Key, apply, make_condition, read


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


class Spec(kcache.Model):
    image_name: str


class WebApp(kcache.CustomResource, group="example.com", version="v1"):
    spec: Spec


async def operate(api: kcache.ApiClient, key: Key) -> None:
    def plain(key: Key) -> None: ...

    apps = Controller(api, WebApp, plain, workers=2, namespace="a").owns(V1Pod)
    assert_type(await apps.read(key), WebApp | None)
    assert_type(Controller(api, V1Pod, plain).get(key), V1Pod | None)
    assert_type(Controller(api, V1Pod, plain, raw=True).get(key), dict[str, Any] | None)
    assert_type(Controller(api, "pods", plain), Controller)
    assert_type(await read(api, V1Pod, "a", "b"), V1Pod | None)
    assert_type(await read(api, WebApp, "a", raw=True), dict[str, Any] | None)
    app = await apply(api, WebApp(spec=Spec(image_name="a")), field_manager="me")
    assert_type(app, WebApp)
    assert_type(make_condition(app, "Ready", True, "Up"), kcache.Condition)
    assert_type((await api.lister(WebApp)).list()[0].spec.image_name, str)
    Spec(image="a")  # type: ignore[call-arg]

import contextlib
import types
import uuid

from kubernetes_asyncio import client

import kcache
from kcache.controller import apply
from kcache.controller.documents import send
from tests.support import until


def model(name, base=kcache.Model, options=None, **fields):
    """What a class statement would make. Each field is a type, or a type and a default."""

    def fill(namespace):
        pairs = {key: each if type(each) is tuple else (each,) for key, each in fields.items()}
        namespace["__annotations__"] = {key: each[0] for key, each in pairs.items()}
        namespace.update({key: each[1] for key, each in pairs.items() if each[1:]})
        namespace["__module__"] = __name__

    return types.new_class(name, (base,), options or {}, fill)


def new_group():
    """Tests share one real server."""
    return f"g{uuid.uuid4().hex[:10]}.example.com"


def resource(options=None, **fields):
    options = {"group": new_group(), "version": "v1"} | (options or {})
    return model("Widget", kcache.CustomResource, options, **fields)


def collection(kind, namespace="default"):
    spec = kind.crd()["spec"]
    where = f"/namespaces/{namespace}" if spec["scope"] == "Namespaced" else ""
    return f"/apis/{spec['group']}/{spec['versions'][0]['name']}{where}/{spec['names']['plural']}"


@contextlib.asynccontextmanager
async def defined(api, kind):
    async def is_served():
        with contextlib.suppress(client.ApiException):
            await api.discovery.refresh()
            return await send(api, "GET", path) and await api.discovery.resolve(kind)

    path = collection(kind)
    name = (await apply(api, kind.crd(), field_manager="test"))["metadata"]["name"]
    try:
        await until(is_served)
        yield
    finally:
        await client.ApiextensionsV1Api(api).delete_custom_resource_definition(name)

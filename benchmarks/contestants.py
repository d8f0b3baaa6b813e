"""Ways to come to hold every pod. Each runs in its own process, and imports before it is timed."""

import asyncio
import ssl

import aiohttp
import msgspec
from kubernetes_asyncio import client, config

from benchmarks.meters import measuring

PAGE = 500


async def stock_configuration(kubeconfig):
    configuration = client.Configuration()
    await config.load_kube_config(kubeconfig, client_configuration=configuration)
    return configuration


async def floor(kubeconfig, pods):
    """Download the pages and skip over their JSON."""

    class Page(msgspec.Struct):
        metadata: dict
        items: list[msgspec.Raw]

    configuration = await stock_configuration(kubeconfig)
    trust = ssl.create_default_context(cafile=configuration.ssl_ca_cert)
    headers = {"Authorization": configuration.api_key["BearerToken"]}
    count, token = 0, ""
    http = aiohttp.ClientSession(configuration.host, headers=headers)
    async with http, measuring() as result:
        while token is not None:
            query = {"limit": PAGE, "continue": token}
            async with http.get("/api/v1/pods", params=query, ssl=trust) as reply:
                page = msgspec.json.decode(await reply.read(), type=Page)
            count, token = count + len(page.items), page.metadata.get("continue")
    assert count == pods
    return result


async def kcache_lister(kubeconfig, count, resource="pods"):
    import kcache

    make = kcache.ApiClient
    configuration = await stock_configuration(kubeconfig)
    async with measuring() as result:
        api = make(configuration, discovery_cache=None)
        informer = api.informer(resource)
        await informer.wait_synced(600)
    assert len(informer.by_key) == count
    async with measuring(result["baseline"]) as result["relist"]:
        await informer.relist(600)
    return result


async def stock_list(kubeconfig, count, resource="pods"):
    async with client.ApiClient(await stock_configuration(kubeconfig)) as api:
        v1, custom = client.CoreV1Api(api), client.CustomObjectsApi(api)
        call, arguments = {
            "pods": (v1.list_pod_for_all_namespaces, ()),
            "secrets": (v1.list_secret_for_all_namespaces, ()),
            "widgets": (custom.list_cluster_custom_object, ("example.com", "v1", "widgets")),
        }[resource]
        held, token = [], None
        async with measuring() as result:
            while not held or token:
                page = await call(*arguments, limit=PAGE, _continue=token)
                is_dict = isinstance(page, dict)
                held += page["items"] if is_dict else page.items
                token = page["metadata"]["continue"] if is_dict else page.metadata._continue
            del page, api.last_response
    assert len(held) == count
    return result


async def shared_informer(kubeconfig, pods):
    import kubernetes
    from kubernetes.informer import SharedInformer

    v1 = kubernetes.client.CoreV1Api(kubernetes.config.new_client_from_config(kubeconfig))
    informer = SharedInformer(v1.list_pod_for_all_namespaces)
    async with measuring() as result:
        informer.start()
        while len(informer.cache.list_keys()) < pods:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
    return result | {"stall": None}


async def kcache_official(kubeconfig, pods):
    import kubernetes

    import kcache.kubernetes

    configuration = kubernetes.client.Configuration()
    kubernetes.config.load_kube_config(kubeconfig, client_configuration=configuration)
    v1 = kubernetes.client.CoreV1Api(
        kcache.kubernetes.ApiClient(configuration, discovery_cache=None)
    )
    async with measuring() as result:
        informer = v1.api_client.informer("pods")
        informer.wait_synced(600)
    assert len(informer.by_key) == pods
    return result | {"stall": None}


async def lightkube_list(kubeconfig, pods):
    import lightkube
    from lightkube.resources.core_v1 import Pod

    api = lightkube.AsyncClient(lightkube.KubeConfig.from_file(kubeconfig))
    async with measuring() as result:
        held = [pod async for pod in api.list(Pod, namespace="*", chunk_size=PAGE)]
    assert len(held) == pods
    return result


async def kopf_index(kubeconfig, pods):
    import kopf

    configuration = await stock_configuration(kubeconfig)
    registry, indexed, done = kopf.OperatorRegistry(), set(), asyncio.Event()

    @kopf.on.login(registry=registry)
    async def login(**_):
        token = configuration.api_key["BearerToken"].removeprefix("Bearer ")
        return kopf.ConnectionInfo(
            server=configuration.host, ca_path=configuration.ssl_ca_cert, token=token
        )

    @kopf.index("", "v1", "pods", registry=registry)
    async def by_name(namespace, name, body, **_):
        indexed.add((namespace, name))
        if len(indexed) == pods:
            done.set()
        return {(namespace, name): dict(body)}

    async with measuring() as result:
        result["task"] = asyncio.create_task(
            kopf.operator(registry=registry, clusterwide=True, standalone=True)
        )
        await done.wait()
    del result["task"]
    return result

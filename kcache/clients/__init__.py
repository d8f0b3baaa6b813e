"""Joins the client libraries to an engine. Only this package and `host` know an HTTP library.

Each library sends through `rest_client.pool_manager`. `seam` puts a shim there, `urllib3_shim` or
`aiohttp_shim`, which makes an `Exchange` of each call and hands it to its owner: `install`, or one
of the classes in `kubernetes`, `kubernetes_asyncio` and `kubernetes_aio`. On the way back,
`decoding` makes models of the reply.
"""

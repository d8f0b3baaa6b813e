"""What the adapters of kubernetes-asyncio and `kubernetes.aio` share: both are built on aiohttp."""

"""The adapter of kubernetes-asyncio."""

"""The adapter for kubernetes-asyncio."""

"""Cache-backed Kubernetes clients for kubernetes-asyncio."""

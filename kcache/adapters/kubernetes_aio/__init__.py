"""The adapter of `kubernetes.aio`, the async half of the official package since release 36."""

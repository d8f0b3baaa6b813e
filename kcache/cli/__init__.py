"""The `kcache` command: `drain`, `cordon` and `uncordon`, with the flags of kubectl."""

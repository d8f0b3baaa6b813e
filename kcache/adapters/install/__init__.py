"""One cache for the process: `kcache.install()` and `KCACHE=auto`."""

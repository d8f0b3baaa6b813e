"""One folder for each client library. Only these know a library, or import one."""

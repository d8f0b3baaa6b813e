"""Starts a cache for what the program keeps reading, and stops it when the program stops.

`demand` counts the reads that no cache answered, and says which scopes they call for. `planner`
checks a scope with the server, and starts its cache. `caches` keeps those of all resources within
the client's bounds.
"""

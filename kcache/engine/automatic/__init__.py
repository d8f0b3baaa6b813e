"""Starts a cache where it pays for itself, and stops it when it no longer does.

The decisions do no I/O. `demand` credits each live read to the scopes that would have answered it,
and picks one that has earned its list. `budget` follows that cache's balance, and `ledger` that of
the whole process. `planner` starts and stops the caches of one resource, and `caches` keeps those
of all resources within the client's limits.
"""

"""Takes each request to a cache or to the server, and knows no client library.

Start at `engine.Engine.handle`. A get, list or watch is parsed by `reads`, matched with a cache by
`reader`, and answered by `answers`, `pages` or `watches`. Everything else, and whatever no cache
can answer exactly, goes through `live`. `explicit` and `automatic` decide which caches exist.
"""

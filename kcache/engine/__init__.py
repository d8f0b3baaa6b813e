"""Takes each request to a cache or to the server, and knows no HTTP library.

Start at `engine.Engine.handle`. It gives each get, list or watch to `dispatcher`, which has it
parsed by `reads`, matched with a cache by `finder`, and answered by `answers`, `pages` or
`watches`. Writes, and reads that no cache can answer exactly, go through `live`. `explicit` and
`automatic` decide which caches exist.
"""

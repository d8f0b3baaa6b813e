"""Gives engines a place to run, a user to act as, and connections of their own.

- `thread`: the hidden thread with its event loop.
- `host`: how a call on any other thread is taken there, and its answer back.
- `users`: which credentials are one user's, and the backend of a kcache client.
- `engines`: the engines of `install`, one for each server and user.
- `connections`, `session`: kcache's own requests, over aiohttp.
- `hooks`: whether the program has put code between its client and the wire.
"""

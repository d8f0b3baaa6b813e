"""Takes each request to a cache or to the server."""

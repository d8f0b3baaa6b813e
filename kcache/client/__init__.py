"""The drop-in client: decides between cache and server for each request."""

"""What the server serves, cached in memory and on disk."""

"""The adapter of the official, synchronous `kubernetes` package."""

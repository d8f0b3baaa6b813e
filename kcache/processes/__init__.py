"""What the operating system can tell of other processes that may write to the same cluster."""

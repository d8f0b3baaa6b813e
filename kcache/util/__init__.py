"""What every layer needs: the clock, backoff, waiting, tasks, logging and argument checks."""

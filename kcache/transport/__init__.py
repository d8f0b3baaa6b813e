"""Requests and watch streams: identities, retries, throttle and write budgets."""

"""Requests and watch streams: credentials, retries, throttle and write budgets."""

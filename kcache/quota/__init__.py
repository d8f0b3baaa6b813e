"""Quotas on the load that creates cause, which is read from informers."""

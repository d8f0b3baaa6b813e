"""Finds a cluster's settings as kubectl does, and keeps its credentials fresh."""

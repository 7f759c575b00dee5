"""Exact metrics with 95% intervals."""

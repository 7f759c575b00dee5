"""Dry runs and benchmarks of a whole store."""

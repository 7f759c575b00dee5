"""Importing tables, deltas, dry runs and benchmarks."""

"""Compiled lookups, and the lock-free cache."""

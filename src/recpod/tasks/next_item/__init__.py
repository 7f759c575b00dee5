"""Recommending the next item of a history."""

"""Scoring held-out cases, and reporting the results."""

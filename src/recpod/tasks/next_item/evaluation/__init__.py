"""Scoring a model of next items beside the simple methods, and what the report shows of it."""

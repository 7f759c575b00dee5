"""Scoring the catalogue after a history, and choosing its best items."""

"""Event logs: each user's history, and the windows that models read of it."""

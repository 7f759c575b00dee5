"""Models that read a history of events."""

"""Models that read a row of features."""

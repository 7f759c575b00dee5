"""Test cases from another file, and which of them the training data holds already."""

"""Saving the training state in parts, and restoring it on any devices."""

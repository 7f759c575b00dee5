"""Labelled rows, and the transforms of their features."""

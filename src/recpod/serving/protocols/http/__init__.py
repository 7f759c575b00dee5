"""Triton's HTTP protocol, and the plain JSON routes."""

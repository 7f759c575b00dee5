"""Delimited text. Arrow parses it, and these modules say how."""

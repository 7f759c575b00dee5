"""Simple signals beside a sequence model: what is popular now, bought again or bought together."""

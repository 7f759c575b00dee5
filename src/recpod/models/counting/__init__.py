"""Models that are fitted by counting, with no gradients."""

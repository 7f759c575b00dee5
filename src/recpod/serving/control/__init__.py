"""Which versions are served, and how they are swapped, copied and pruned."""

"""Working out how to read a table: flags come first, names suggest, and counts decide."""

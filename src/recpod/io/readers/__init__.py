"""Finding files, and reading each format into a frame of raw cells."""

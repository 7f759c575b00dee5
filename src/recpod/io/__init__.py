"""From files to a table of cells, each column with its role; and results back to files."""

"""The workers beyond the first, and the calls between the server's processes."""

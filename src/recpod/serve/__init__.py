"""Only `piped`, which exported Triton models run by this name. The server is in `serving`."""

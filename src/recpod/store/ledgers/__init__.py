"""The last tier, which holds all of a table's rows and orders its updates."""

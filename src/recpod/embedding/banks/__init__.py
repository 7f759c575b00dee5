"""How the back ends hold tables of one width on devices, and move their rows."""

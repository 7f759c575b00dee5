"""What the server can serve. `base.py` is the interface."""

"""Opening an HPS config as a store."""

from recpod.store.store import open_config

__all__ = ["open_config"]

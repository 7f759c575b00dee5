"""The parameter server looks up embeddings by key, through a cache, RAM and a disk.

It needs no JAX. [The parameter server](docs/store.md) is its manual.
"""

from recpod.store.delta import write_delta
from recpod.store.settings import Tiers
from recpod.store.store import Store
from recpod.store.table import Table
from recpod.store.tools.planning import plan

__all__ = ["Store", "Table", "Tiers", "plan", "write_delta"]

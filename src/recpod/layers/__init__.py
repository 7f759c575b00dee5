"""Layers that look up embeddings in a store, with the same arguments as HPS's layers.

The modules `jax`, `tensorflow` and `torch` each have `Init`, `Shutdown`, `LookupLayer` and
`SparseLookupLayer`. [Coming from HPS](docs/hps.md#layers) explains their arguments.
"""

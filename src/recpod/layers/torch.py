"""HPS's PyTorch layer, and a pooling one beside it: `import recpod.layers.torch as hps_torch`.

They are custom operators, so TorchScript, `torch.compile` and `torch.export` keep them. Import this
module before loading a model that holds one.
"""

import json
import os
from dataclasses import astuple
from typing import TYPE_CHECKING

from recpod.errors import import_extra
from recpod.layers.runtime import Init, Reference, Shutdown, checked_combiner, pool_rows

if TYPE_CHECKING:
    import torch
else:
    torch = import_extra("torch", "torch")

__all__ = ["Init", "LookupLayer", "Shutdown", "SparseLookupLayer"]


@torch.library.custom_op("recpod::lookup", mutates_args=())
def _lookup(keys: torch.Tensor, names: str, width: int, max_norm: float | None) -> torch.Tensor:
    table = Reference(*json.loads(names)).table()
    return torch.from_numpy(table.lookup(keys.numpy(force=True), max_norm=max_norm)).to(keys.device)


@_lookup.register_fake
def _(keys: torch.Tensor, names: str, width: int, max_norm: float | None) -> torch.Tensor:
    return keys.new_empty((*keys.shape, width), dtype=torch.float32)


@torch.library.custom_op("recpod::pool", mutates_args=())
def _pool(
    keys: torch.Tensor,
    rows: torch.Tensor,
    count: int,
    weights: torch.Tensor | None,
    names: str,
    width: int,
    combiner: str | None,
    max_norm: float | None,
) -> torch.Tensor:
    table = Reference(*json.loads(names)).table()
    pooling = checked_combiner(combiner), max_norm
    key_weights = None if weights is None else weights.float().numpy(force=True)
    pooled = pool_rows(
        table, keys.numpy(force=True), rows.numpy(force=True), count, key_weights, *pooling
    )
    return torch.from_numpy(pooled).to(keys.device)


@_pool.register_fake
def _(keys: torch.Tensor, rows: torch.Tensor, count: int, *others: int) -> torch.Tensor:
    _weights, _names, width = others[:3]
    return keys.new_empty((count, width), dtype=torch.float32)


class _Layer(torch.nn.Module):
    def __init__(
        self,
        ps_config_file: str | os.PathLike[str],
        model_name: str,
        table_id: int | str,
        emb_vec_size: int,
    ) -> None:
        """`ps_config_file` may be "" after `Init`."""
        super().__init__()
        reference = Reference.of(ps_config_file, model_name, table_id, emb_vec_size)
        self.names, self.emb_vec_size = json.dumps(astuple(reference)), reference.width

    def extra_repr(self) -> str:
        return self.names


class LookupLayer(_Layer):
    """Gives float32 vectors of shape `keys.shape + (emb_vec_size,)`, on the keys' device."""

    def forward(self, keys: torch.Tensor, max_norm: float | None = None) -> torch.Tensor:
        return torch.ops.recpod.lookup(keys, self.names, self.emb_vec_size, max_norm)


class SparseLookupLayer(_Layer):
    """Pools each row of a 2-D sparse tensor of keys. An empty row gives zeros."""

    def forward(
        self,
        sp_ids: torch.Tensor,
        sp_weights: torch.Tensor | None = None,
        name: str | None = None,
        combiner: str | None = None,
        max_norm: float | None = None,
    ) -> torch.Tensor:
        places, keys = _entries(sp_ids)
        weights: torch.Tensor | None = None
        if sp_weights is not None:
            weight_places, weights = _entries(sp_weights.detach())
            if not torch.equal(weight_places, places):
                raise ValueError("sp_weights must have its entries where sp_ids has")
        count, width = sp_ids.shape[0], self.emb_vec_size
        return torch.ops.recpod.pool(
            keys, places[0], count, weights, self.names, width, combiner, max_norm
        )


def _entries(sparse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Never coalesced, which would add up the keys that share a place."""
    if sparse.is_sparse_csr:
        sparse = sparse.to_sparse()
    if not sparse.is_sparse or sparse.dim() != 2:
        raise TypeError("sp_ids and sp_weights must be 2-D sparse tensors, COO or CSR")
    return sparse._indices(), sparse._values()

"""The `hardware.` settings. They change how a step runs and rounds, and not what it computes."""

from dataclasses import dataclass
from typing import Literal

from recpod.config import bounded
from recpod.schema import Attention


@dataclass(frozen=True)
class HardwareConfig:
    """A field left as None comes from the hardware's rule or the model. See docs/settings.md."""

    mesh: tuple[int, ...] | None = None
    precision: Literal["float32", "bfloat16"] | None = None
    attention: Attention | None = None
    embedding: Literal["sharded", "sparsecore", "host", "disk"] | None = None
    table_folder: str | None = None
    remat_save: str | None = None
    remat_offload: str | None = None
    remat_recompute: str | None = None
    compiler_options: tuple[str, ...] = ()
    micro_batches: int | None = bounded(None, 1)
    steps_per_call: int | None = bounded(None, 1, below=1025)
    pad_batch: bool | None = None
    placement: tuple[str, ...] = ()
    dense: Literal["replicated", "sharded"] | None = None
    exchange_rows: int | None = bounded(None, 1, below=2**24)
    device_gb: float | None = bounded(None, above=0)
    checkpoint_gb: float | None = bounded(None, 0)

    @property
    def tables_on_host(self) -> bool:
        return self.embedding in ("host", "disk")

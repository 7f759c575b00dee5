"""The back end that the settings name, if it can run here."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from recpod.distributed.devices import Devices
from recpod.embedding.backend import EmbeddingBackend, InitialRows, Rows
from recpod.embedding.host import HostBackend
from recpod.embedding.optimizers import OptimizerName
from recpod.embedding.sharded import ShardedBackend
from recpod.errors import RecpodError, import_extra
from recpod.hardware.accelerators import CHIPS, Accelerator
from recpod.hardware.settings import HardwareConfig
from recpod.schema import Feature, TableShape


class BackendFactory(Protocol):
    """The constructor that every back end has.

    `average` is the decay of the rows' moving average, or 0 for none. `sample` gives a few batches
    of one device, the same on every host, to plan from. `memory` is a device's, in bytes.
    """

    def __call__(
        self,
        tables: Sequence[TableShape],
        features: Sequence[Feature],
        optimizer: OptimizerName,
        average: float = 0.0,
        *,
        starts: Mapping[str, InitialRows] | None = None,
        devices: Devices,
        hardware: HardwareConfig,
        sample: Callable[[], Sequence[Rows]],
        memory: int | None = None,
    ) -> EmbeddingBackend[Any]: ...


def find_backend(
    hardware: HardwareConfig, accelerator: Accelerator, optimizer: OptimizerName
) -> BackendFactory:
    if hardware.table_folder and hardware.embedding != "disk":
        raise RecpodError("hardware.table_folder is only for hardware.embedding=disk.")
    if hardware.tables_on_host and hardware.placement:
        raise RecpodError(f"hardware.embedding={hardware.embedding} takes no hardware.placement.")
    if hardware.embedding != "sparsecore":
        return HostBackend if hardware.tables_on_host else ShardedBackend
    if obstacle := sparse_core_obstacle(accelerator):
        raise RecpodError(f"{obstacle} Or leave hardware.embedding=sparsecore out.")
    if optimizer == "rowwise_adagrad":
        raise RecpodError(
            "SparseCore updates a row in pieces, so it cannot run rowwise_adagrad. Set "
            "train.table_optimizer to adagrad, adam or sgd."
        )
    if hardware.placement:
        raise RecpodError(
            "SparseCore splits every table by rows, so it takes no hardware.placement."
        )
    import_extra("jax_tpu_embedding", "tpu")
    from recpod.embedding.sparsecore.backend import SparseCoreBackend

    return SparseCoreBackend


def sparse_core_obstacle(accelerator: Accelerator) -> str | None:
    """Why SparseCore cannot be used here, or None if it can."""
    if sys.version_info < (3, 12):
        return (
            "SparseCore needs Python 3.12 or newer, as jax-tpu-embedding does, and this is 3.11. "
            "Install recpod[tpu] under a newer Python."
        )
    if not accelerator.chip.sparse_cores:
        chips = ", ".join(name for name, chip in CHIPS.items() if chip.sparse_cores)
        return f"{accelerator.name} has no SparseCore. Use one of {chips}."
    if accelerator.slices > 1:
        return "SparseCores exchange rows only within a slice. Use one slice."
    if accelerator.devices.bit_count() != 1:
        return f"SparseCore needs a power of two of devices, not {accelerator.devices}."
    return None

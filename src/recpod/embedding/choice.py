"""The back end that the settings name, if it can run here."""

import sys
from collections.abc import Callable

from recpod.embedding.backend import EmbeddingBackend
from recpod.embedding.host import HostBackend
from recpod.embedding.optimizers import OptimizerName
from recpod.embedding.sharded import ShardedBackend
from recpod.errors import RecpodError, import_extra
from recpod.hardware.accelerators import CHIPS, Accelerator
from recpod.hardware.settings import HardwareConfig


def find_backend(
    hardware: HardwareConfig, accelerator: Accelerator, optimizer: OptimizerName
) -> Callable[..., EmbeddingBackend]:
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

"""The `hardware.` settings."""

from dataclasses import dataclass
from typing import Literal

from recpod.config import bounded
from recpod.schema import Attention


@dataclass(frozen=True)
class HardwareConfig:
    """The `hardware.` settings change how a step runs and rounds, but not what it computes.

    Several defaults come from [the rule for your accelerator](docs/accelerators.md#rules). See also
    [Sharded training](docs/sharding.md).
    """

    mesh: tuple[int, ...] | None = None
    """The shape of the device mesh: two numbers, of which one may be -1. The second must divide the
    number of devices in a slice. Default: the number of slices, and the number of devices in each.
    """
    precision: Literal["float32", "bfloat16"] | None = None
    """The type that the step computes in. Default: from the rule."""
    attention: Attention | None = None
    """The [implementation of attention](docs/accelerators.md#attention). Default: from the rule."""
    embedding: Literal["sharded", "sparsecore", "host", "disk"] | None = None
    """Where the embedding tables live. `host` and `disk` are for [tables larger than the
    device](docs/large.md#tables-larger-than-the-device). Default: `sharded`."""
    table_folder: str | None = None
    """Where `hardware.embedding=disk` keeps the tables during training. Default: the folder that
    holds the run."""
    remat_save: str | None = None
    """A regular expression for [the activations](docs/accelerators.md#remat) to keep on the device.
    Default: from the rule."""
    remat_offload: str | None = None
    """A regular expression for the activations to move to host memory. Default: from the rule."""
    remat_recompute: str | None = None
    """A regular expression for the activations to recompute. Default: from the rule."""
    compiler_options: tuple[str, ...] = ()
    """`NAME=VALUE` adds a compiler option, and `NAME=default` removes one that the rule sets.
    Default: the rule's options."""
    micro_batches: int | None = bounded(None, 1)
    """The number of parts of a device's batch, which run one after another. Default: enough to fit
    the device, and to keep the logits under 128 MiB, or under an eighth of an accelerator's memory.
    """
    steps_per_call: int | None = bounded(None, 1, below=1025)
    """The number of steps in one call of the compiled program. More steps keep a fast device from
    waiting for Python. Default: 16 on a single known GPU, and otherwise 1."""
    pad_batch: bool | None = None
    """Whether to pad a batch that does not divide evenly among the devices. Default: true on a CPU,
    or if the batch size is the default."""
    placement: tuple[str, ...] = ()
    """How [tables are placed](docs/sharding.md#tables): `replicated`, `rows`, `whole` or
    `whole:DEVICE`. Put `TABLE=` in front to place only that table. Default: chosen by the planner.
    """
    dense: Literal["replicated", "sharded"] | None = None
    """Whether each device holds all the dense weights or a share of them. Default: chosen by their
    size."""
    exchange_rows: int | None = bounded(None, 1, below=2**24)
    """The number of rows that one device sends to another in a round. Default: measured, or 2,048
    on SparseCore."""
    device_gb: float | None = bounded(None, above=0)
    """The memory of one device to plan for, in GB. Default: what an accelerator reports. A CPU has
    no limit."""
    checkpoint_gb: float | None = bounded(None, 0)
    """The host memory for rows that wait to be written to a checkpoint, in GB. Default: 32, or 0.1
    on a CPU."""

    @property
    def tables_on_host(self) -> bool:
        return self.embedding in ("host", "disk")

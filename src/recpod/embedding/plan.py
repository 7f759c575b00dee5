"""Where each table goes: a copy on every device, whole on one, or split by rows over all."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple, cast, get_args

from recpod.errors import RecpodError, TooLargeError, quote, suggest
from recpod.messages import size_text

PlacementKind = Literal["replicated", "whole", "rows"]

_REPLICATE_UP_TO = 4
"""A table is replicated up to this many times the rows that a device asks of it in a step. Summing
its whole gradient then moves about as much as exchanging the rows would, in fewer collectives."""
_SMALL_SHARE = 1 / 16
"""A table stays whole if its bytes and its traffic are below this part of a device's share."""


class TableLoad(NamedTuple):
    rows: int
    row_bytes: int
    """This includes the optimizer's state and any average."""
    rows_per_step: float
    """Distinct rows that one device asks for in a step."""

    @property
    def bytes(self) -> int:
        return self.rows * self.row_bytes


class Placement(NamedTuple):
    kind: PlacementKind
    device: int = 0
    """The one that has a whole table, or row 0 of a split one. Later rows go round in turn."""


class ShardingPlan(NamedTuple):
    devices: int
    loads: Mapping[str, TableLoad]
    placements: Mapping[str, Placement]

    @property
    def device_bytes(self) -> int:
        """Every device sets aside as much as the fullest needs."""
        everywhere, whole = 0, [0] * self.devices
        for name, (kind, device) in self.placements.items():
            load = self.loads[name]
            if kind == "whole":
                whole[device] += load.bytes
            else:
                parts = self.devices if kind == "rows" else 1
                everywhere += -(-load.rows // parts) * load.row_bytes
        return everywhere + max(whole)

    def describe(self) -> list[str]:
        total = sum(load.bytes for load in self.loads.values())
        lines = [
            f"Tables with their optimizer state: {size_text(total)}, and "
            f"{size_text(self.device_bytes)} on each of {self.devices} devices."
        ]
        width = max(map(len, self.loads), default=0)
        for name, load in sorted(self.loads.items(), key=lambda item: -item[1].bytes):
            kind, device = self.placements[name]
            where = {"rows": "split by rows", "whole": f"whole on device {device}"}.get(kind, kind)
            lines.append(
                f"  {name:{width}}  {load.rows:>13,} rows  {size_text(load.bytes):>9}  "
                f"{load.rows_per_step:>9,.0f} a step  {where}"
            )
        return lines


def make_plan(
    loads: Mapping[str, TableLoad],
    devices: int,
    wishes: Iterable[str] = (),
    memory: int | None = None,
    split: bool = False,
) -> ShardingPlan:
    """`wishes` are `hardware.placement`. `memory` is the most bytes that a device may hold.

    With `split`, or to fit, a table that has no wish is split by rows.
    """
    wanted = _parse_wishes(wishes, loads, devices)
    if devices == 1:
        plan = ShardingPlan(1, loads, dict.fromkeys(loads, Placement("whole")))
    else:
        plan = _place(loads, devices, wanted)
        if split or (memory and plan.device_bytes > memory):
            plan = _place(loads, devices, dict.fromkeys(loads, ("rows", None)) | wanted)
    if memory and plan.device_bytes > memory:
        total = sum(load.bytes for load in loads.values())
        least = max(-(-total // memory), devices if wanted else devices + 1)
        unplaced = " without hardware.placement" if wanted else ""
        raise TooLargeError(
            f"The tables need {size_text(plan.device_bytes)} on a device, which has "
            f"{size_text(memory)}. Use {least} devices or more{unplaced}, keep them off the "
            "devices with hardware.embedding=host, or shrink them with "
            "data.min_count, data.hash_buckets, model.width, train.average=0 or "
            "train.table_optimizer=rowwise_adagrad.",
            plan.device_bytes,
        )
    return plan


_Wishes = dict[str, tuple[PlacementKind, int | None]]


def _place(loads: Mapping[str, TableLoad], devices: int, wanted: _Wishes) -> ShardingPlan:
    """Whole tables go, the heaviest first, to the device that has the least so far."""
    copied = {
        name for name, load in loads.items() if load.rows <= _REPLICATE_UP_TO * load.rows_per_step
    }
    others = [load for name, load in loads.items() if name not in copied]
    size, traffic = sum(load.bytes for load in others), sum(load.rows_per_step for load in others)
    weights = {
        name: devices * max(load.bytes / (size or 1), load.rows_per_step / (traffic or 1))
        for name, load in loads.items()
    }
    placements: dict[str, Placement] = {}
    filled = [0.0] * devices
    for index, name in enumerate(sorted(loads, key=lambda name: -weights[name])):
        if name in wanted:
            kind, device = wanted[name]
        elif name in copied:
            kind, device = "replicated", None
        else:
            kind, device = "rows" if weights[name] > _SMALL_SHARE else "whole", None
        if kind == "whole":
            device = filled.index(min(filled)) if device is None else device
            filled[device] += weights[name]
        # Each table's reserved rows are hot, so split tables begin on different devices.
        placements[name] = Placement(kind, index % devices if device is None else device)
    return ShardingPlan(devices, loads, placements)


def _parse_wishes(wishes: Iterable[str], tables: Mapping[str, TableLoad], devices: int) -> _Wishes:
    general: _Wishes = {}
    named: _Wishes = {}
    for wish in wishes:
        table, equals, how = wish.rpartition("=")
        kind, colon, device = how.strip().partition(":")
        if kind not in get_args(PlacementKind) or (
            colon and not (kind == "whole" and device.isdecimal())
        ):
            raise RecpodError(
                "hardware.placement takes replicated, rows, whole or whole:DEVICE, alone or after "
                f"TABLE=, not {quote(wish)}."
            )
        if colon and int(device) >= devices:
            raise RecpodError(f"hardware.placement {quote(wish)}: devices are 0 to {devices - 1}.")
        if equals and table not in tables:
            hint = suggest(table, tables)
            raise RecpodError(f"hardware.placement names no table in {quote(wish)}. {hint}")
        choice = cast(PlacementKind, kind), int(device) if colon else None
        if equals:
            named[table] = choice
        else:
            general = dict.fromkeys(tables, choice)
    return general | named

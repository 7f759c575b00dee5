"""Finding the checkpoints that the hosts have between them, and loading one onto any devices."""

import logging
from collections import Counter
from typing import Any, NamedTuple

import jax
import numpy as np

from recpod.errors import RecpodError
from recpod.training.checkpoint.parts import DENSE, MANIFEST, DamagedError, Parts
from recpod.training.checkpoint.saving import steps_in
from recpod.training.dense import named
from recpod.training.run_folder import RunFolder
from recpod.training.step import State, Stepper

log = logging.getLogger(__name__)
_LISTING = "listing checkpoints"


class Checkpoint(NamedTuple):
    step: int
    record: dict[str, Any]
    parts: list[tuple[str, int, str]]
    """Each one's kind, first row and file."""
    keepers: dict[str, list[int]]
    """By file: the hosts that keep a folder with it."""

    def copies(self) -> int:
        return min(map(len, self.keepers.values()))


def find_checkpoints(run: RunFolder) -> dict[int, Checkpoint]:
    """The whole ones. If there are some and none is whole, that is an error."""
    found, problems, hosts = {}, {}, run.hosts
    listing = _own_listing(run) if run.keeps else {}
    seals = [(step, _seal(own)) for step, (own, _) in listing.items() if own]
    everyone = enumerate(hosts.gather(_LISTING, seals))
    holders = {(step, seal): rank for rank, own in everyone for step, seal in own}
    for (step, _), holder in holders.items():  # manifests can be large, so each is sent once
        own, files = listing.get(step, (None, set()))
        manifest = hosts.gather(_LISTING, own if hosts.rank == holder else None)[holder]
        if isinstance(manifest, str):
            problems[step] = manifest
            continue
        keepers = _keepers(run, [name for *_, name in manifest["parts"]], files)
        if lost := [name for name, ranks in keepers.items() if not ranks]:
            problems[step] = f"no host has {lost[0]}. Were two hosts lost or left out?"
        else:
            found[step] = Checkpoint(step, manifest["record"], manifest["parts"], keepers)
    for step in listing.keys() - {step for step, _ in holders}:
        Parts(run.files, step).remove()  # it was never finished
    usable = {step: each for step, each in found.items() if each.record["best_step"] in (0, *found)}
    for step in found.keys() - usable.keys():
        problems[step] = f"its best step, {found[step].record['best_step']}, is not whole"
    for step in sorted(problems.keys() - usable.keys(), reverse=True):
        if not usable:
            raise _damaged(run, step, problems[step])
        if step > max(usable) and run.hosts.rank == 0:
            log.warning(f"The checkpoint of step {step} is passed over: {problems[step]}")
    return usable


def restore(
    run: RunFolder, stepper: Stepper, checkpoint: Checkpoint, into: State | None = None
) -> State:
    """Each part is read once, by a host that has it. If it is damaged there, its copy is tried.

    It consumes `into`, and uses its tables again, since they may not fit twice.
    """
    hosts, files, shapes = run.hosts, Parts(run.files, checkpoint.step), stepper.layout.shapes
    dense = {name: np.zeros(like.shape, like.dtype) for name, like in named(shapes).items()}
    tables = into["tables"] if into else stepper.backend.init(stepper.seed, starts=False)
    problems: dict[str, str] = {}
    left, attempt = checkpoint.parts, 0
    while left:
        for *_, name in left:
            if attempt >= len(checkpoint.keepers[name]):
                raise _damaged(run, checkpoint.step, problems[name])
        readers, failed = _readers(run, checkpoint, left, attempt), {}
        for table in dict.fromkeys(part[0] for part in left):
            ranks = [readers[name] for own, _, name in left if own == table]
            own = [part for part in left if part[0] == table and readers[part[2]] == hosts.rank]
            for turn in range(max(Counter(ranks).values())):
                _, first, name = own[turn] if turn < len(own) else ("", 0, "")
                arrays: Any = None
                try:
                    if name:
                        arrays = files.read(name)
                except RecpodError as error:
                    spare = attempt + 1 < len(checkpoint.keepers[name])
                    if not spare and not isinstance(error, DamagedError):
                        raise
                    failed[name] = f"{error}" + f", on {hosts.name(hosts.rank)}" * (hosts.count > 1)
                hosts.gather("reading a checkpoint")
                if table != DENSE:
                    tables = stepper.backend.restore(tables, table, first, arrays)
                else:
                    dense = stepper.devices.broadcast({**dense, **(arrays or {})}, ranks[0])
        problems = {
            n: p for own in hosts.gather("reading a checkpoint", failed) for n, p in own.items()
        }
        left, attempt = [part for part in left if part[2] in problems], attempt + 1
    leaves = [dense[name] for name in named(shapes)]
    return {
        **stepper.layout.place(jax.tree.unflatten(jax.tree.structure(shapes), leaves)),
        "tables": tables,
    }


def _readers(run: RunFolder, checkpoint: Checkpoint, parts: Any, attempt: int) -> dict[str, int]:
    """The work is spread over the copies, and over the hosts that share a folder."""
    readers, taken = {}, Counter[int]()
    for part in parts:
        keepers = checkpoint.keepers[part[2]]
        keeper = keepers[(int(part[2].split(".")[0][-4:], 16) + attempt) % len(keepers)]
        able = [rank for rank, own in enumerate(run.keepers) if own == keeper]
        readers[part[2]] = reader = min(able, key=taken.__getitem__)
        taken[reader] += 1
    return readers


def _own_listing(run: RunFolder) -> dict[int, tuple[Any, set[str]]]:
    """By step: the manifest, or what is wrong with it, or None; and the files."""
    listing: dict[int, tuple[Any, set[str]]] = {}
    for step in steps_in(run):
        parts = Parts(run.files, step)
        names = set(run.files.names(parts.folder))
        try:
            listing[step] = parts.read_manifest() if MANIFEST in names else None, names
        except DamagedError as error:
            listing[step] = str(error), names
    return listing


def _seal(manifest: Any) -> str:
    return manifest if isinstance(manifest, str) else str(manifest["checksum"])


def _keepers(run: RunFolder, names: list[str], files: set[str]) -> dict[str, list[int]]:
    keepers: dict[str, list[int]] = {name: [] for name in names}
    own = [at for at, name in enumerate(names) if name in files]
    for rank, places in enumerate(run.hosts.gather(_LISTING, own)):
        for at in places:
            keepers[names[at]].append(rank)
    return keepers


def _damaged(run: RunFolder, step: int, cause: str) -> RecpodError:
    return RecpodError(
        f"The checkpoint {run.files}/checkpoints/{step} is damaged: {cause.rstrip('.')}. Restore "
        f"it, or delete {run.files}/checkpoints to train this run again from its start."
    )

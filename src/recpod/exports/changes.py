"""`export --delta`: only the rows that differ from the model's latest version."""

import logging
from pathlib import Path

from recpod.bundle import deltas, repository
from recpod.bundle.format import Bundle
from recpod.errors import RecpodError

log = logging.getLogger(__name__)


def write_delta(bundle: Bundle, model: Path, draft: Path) -> bool:
    """False, with a note and nothing written, where the version has to be whole."""
    folders = {number: model / str(number) for number in repository.versions(model)}
    usable = repository.RepositoryState.read(model).usable(folders)
    if not usable:
        log.info("There is no earlier version, so this one is written whole.")
        return False
    latest = folders[usable[-1]]
    if len(deltas.chain(latest)) == deltas.MOST_IN_A_ROW:
        log.info(f"After {deltas.MOST_IN_A_ROW} deltas in a row, this version is written whole.")
        return False
    base = Bundle(latest)
    for side in (base, bundle):
        is_float = all(entry["dtype"] == "float32" for entry in side.manifest["tables"])
        if "index" in side.manifest or not is_float:
            raise RecpodError(f"{side.source} has int8 rows or an index. Export without --delta.")
    widths = {entry["name"]: entry["width"] for entry in base.manifest["tables"]}
    changed = 0
    for entry in bundle.manifest["tables"]:
        name = entry["name"]
        before = base.rows(name) if widths.get(name) == entry["width"] else None
        changed += deltas.write_table(draft / entry["folder"], bundle.rows(name), before)
    deltas.write_rest(draft, bundle.path, bundle.manifest, usable[-1], base.manifest["sha256"])
    total = sum(entry["rows"] for entry in bundle.manifest["tables"])
    log.info(f"{changed:,} of {total:,} rows are new or changed since version {usable[-1]}.")
    return True

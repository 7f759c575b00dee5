"""A bundle's tables as int8 rows. Dense weights are small, and stay as they are."""

import logging
from pathlib import Path
from typing import Any

import pyarrow as pa

from recpod.bundle.format import ROW_FILES, Bundle, write_manifest
from recpod.exports import measuring
from recpod.store.spec import TableSpec
from recpod.tasks.registry import load

log = logging.getLogger(__name__)


def quantize_tables(original: Path, draft: Path, cases: pa.Table) -> None:
    """`draft` is a copy of `original`."""
    bundle, tables = Bundle(original), []
    for entry in bundle.manifest["tables"]:
        spec = TableSpec.of("bundle/table", entry["width"], dtype="int8")
        folder = draft / entry["folder"]
        if spec.row_bytes >= 4 * spec.width:  # as with the counts of `popularity`
            tables.append(entry)
            continue
        with (folder / ROW_FILES["int8"]).open("wb") as file:
            for keys, rows in bundle.rows(entry["name"]).scan():
                file.write(spec.encode(keys, rows.view("<f4")).tobytes())
        (folder / ROW_FILES["float32"]).unlink()
        tables.append(entry | {"dtype": "int8"})
    manifest = bundle.manifest | {"tables": tables}
    write_manifest(draft, manifest)
    sizes = [
        sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        for folder in (original, draft)
    ]
    changes: dict[str, Any] = {
        "bytes": sizes,
        **measuring.compare([load(original), load(draft)], cases),
    }
    write_manifest(draft, manifest | {"quantized": {"cases": len(cases), **changes}})
    for line in [
        f"float32 -> int8, on {len(cases):,} validation cases:",
        *measuring.describe(changes),
    ]:
        log.info(line)

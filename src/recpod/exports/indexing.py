"""Adding an approximate index of its items to a bundle."""

import logging
from pathlib import Path

import pyarrow as pa

from recpod.bundle.format import INDEX, write_manifest
from recpod.exports import measuring
from recpod.tasks.registry import load

log = logging.getLogger(__name__)

_TUNING_CASES, _MEASURED_CASES = 4000, 1000


def add_index(draft: Path, cases: pa.Table) -> None:
    exact = load(draft)
    manifest = exact.bundle.manifest
    facts = exact.build_index(cases[:_TUNING_CASES], draft / INDEX)
    write_manifest(draft, manifest | {"index": facts})
    changes = measuring.compare([exact, load(draft)], cases[:_MEASURED_CASES])
    write_manifest(draft, manifest | {"index": facts | changes})
    for line in ["Exact search -> the index:", *measuring.describe(changes)]:
        log.info(line)

"""Adding an approximate index of its items to a bundle."""

import logging
from pathlib import Path

import pyarrow as pa

from recpod.bundle.format import INDEX, write_manifest
from recpod.errors import RecpodError, import_extra
from recpod.exports import measuring
from recpod.tasks.predictor import Predictor
from recpod.tasks.registry import load

log = logging.getLogger(__name__)

FEWEST_ITEMS, _MANY_ITEMS = 2000, 200_000
_TUNING_CASES, _MEASURED_CASES = 4000, 1000


def check_can_index(predictor: Predictor) -> None:
    import_extra("faiss", "index")
    if predictor.indexable_items < FEWEST_ITEMS:
        raise RecpodError(
            f"--index needs a sequence model that recommends from vectors of {FEWEST_ITEMS:,} "
            "items or more."
        )


def suggest_index(predictor: Predictor) -> None:
    items = predictor.indexable_items
    if items >= _MANY_ITEMS and "index" not in predictor.bundle.manifest:
        log.info(f"Each request will score all {items:,} items. --index makes that faster.")


def add_index(draft: Path, cases: pa.Table) -> None:
    exact = load(draft)
    manifest = exact.bundle.manifest
    facts = exact.build_index(cases[:_TUNING_CASES], draft / INDEX)
    write_manifest(draft, manifest | {"index": facts})
    changes = measuring.compare([exact, load(draft)], cases[:_MEASURED_CASES])
    write_manifest(draft, manifest | {"index": facts | changes})
    for line in ["Exact search -> the index:", *measuring.describe(changes)]:
        log.info(line)

"""Adding an index to a bundle: building it, choosing its effort, and measuring its recall."""

import itertools
import logging
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from recpod.bundle.format import INDEX, Bundle, write_manifest
from recpod.data.events.histories import Histories
from recpod.errors import RecpodError
from recpod.evaluation.metrics.ranks import CUTOFF
from recpod.exports import measuring
from recpod.tasks.next_item.recommender import Recommender
from recpod.tasks.next_item.scoring.scorer import SequenceScorer
from recpod.tasks.next_item.scoring.search import Effort, ItemIndex

log = logging.getLogger(__name__)
AIM, LOWEST_RECALL = 0.98, 0.9
_MOST_CASES, _FEWEST_CASES = 1000, 20
_CODES_PER_COMPARISON = 100
"""Comparing one item closely takes about as long as reading so many items' 4-bit codes."""


def add_index(draft: Path, cases: pa.Table) -> None:
    """The effort is chosen on half of the cases, and the recall measured on the other half."""
    bundle = Bundle(draft)
    exact, indexed = Recommender(bundle), Recommender(bundle)
    scorer, count = indexed.scorer, len(exact.catalogue.ids)
    cases = cases[: 4 * _MOST_CASES]
    histories = measuring.histories_of(exact, cases)
    known = np.flatnonzero(histories.lengths > 0)[:_MOST_CASES]
    if len(known) < _FEWEST_CASES:
        raise RecpodError(
            f"Measuring an index needs {_FEWEST_CASES} held-out histories, not {len(known)}."
        )
    log.info(f"Indexing {count:,} items.")
    scorer.index = index = ItemIndex.build(
        lambda at: scorer.model.encode_items(scorer.vectors[at]), count
    )
    choosing, testing = (
        (histories[part], exact.scorer.top(histories[part], CUTOFF)[0])
        for part in np.array_split(known, 2)
    )
    for effort in _efforts(index.lists, count):
        index.effort = effort
        if _recall(scorer, *choosing) >= AIM:
            break
    if (recall := _recall(scorer, *testing)) < LOWEST_RECALL:
        raise RecpodError(
            f"The index finds only {recall:.1%} of the best items. Export without --index."
        )
    changes = measuring.compare([exact, indexed], cases[:_MOST_CASES])
    measured: dict[str, Any] = {"recall": recall, "cases": len(testing[1]), **changes}
    write_manifest(draft, bundle.manifest | {"index": index.save(draft / INDEX) | measured})
    log.info(
        f"Recall@{CUTOFF} is {recall:.3f}, on {len(testing[1]):,} validation histories. It reads "
        f"{index.effort.probes:,} of {index.lists:,} lists, and compares {index.effort.compared:,} "
        "items closely. Exact search -> the index:"
    )
    for line in measuring.describe(changes):
        log.info(line)


def _efforts(lists: int, count: int) -> list[Effort]:
    """The cheapest first."""
    probes = {max(lists >> halvings, 1) for halvings in range(9)}
    efforts = itertools.starmap(Effort, itertools.product(probes, (256, 1024, 2048, 4096, 16384)))
    return sorted(
        efforts, key=lambda e: count * e.probes / lists + _CODES_PER_COMPARISON * e.compared
    )


def _recall(scorer: SequenceScorer, histories: Histories, best: np.ndarray) -> float:
    found = scorer.top(histories, CUTOFF)[0]
    return float((best[:, :, None] == found[:, None]).any(2)[best >= 0].mean())

"""A run's results case by case, which its report and `compare` are made from."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from recpod.data.events.histories import Histories
from recpod.data.events.log import EventLog
from recpod.errors import RecpodError
from recpod.evaluation.metrics.ranks import CUTOFF
from recpod.tasks.next_item.recommender import Recommender

CASES = "cases.parquet"
_USERS = 5


class Example(NamedTuple):
    """Items are given by their titles too, if they have them."""

    user: str
    history: list[str]
    target: str
    recommended: list[str]


class Shown(NamedTuple):
    """Of the lists that a sample of the test cases would be shown."""

    lists: int
    distinct: int
    items: int
    popular_share: float
    """Of the places, those that the most frequent hundredth of the items take."""
    examples: list[Example]


class Findings(NamedTuple):
    scores: dict[str, Any]
    """As in `metrics.json`."""
    cases: pa.Table
    """A row for each test case. docs/formats.md has the columns."""
    shown: Shown | None = None


def sample_recommendations(
    model: Recommender, log: EventLog, targets: np.ndarray, histories: Histories
) -> Shown:
    best, size = model.scorer.top(histories, CUTOFF)[0], len(model.catalogue.ids)

    def named(ids: pa.Array) -> list[str]:
        pairs = zip(ids.to_pylist(), model.titles_of(ids), strict=True)
        return [f"{title} ({id_})" if title else id_ for id_, title in pairs]

    users, examples = log.users_at(targets), []
    firsts = np.unique(log.people[users], return_index=True)[1]
    for at in np.sort(np.random.default_rng(0).permutation(firsts)[:_USERS]):
        events = slice(max(log.starts[users[at]], targets[at] - CUTOFF), targets[at] + 1)
        *history, target = named(log.item_ids.take(log.items[events]))
        recommended = named(model.catalogue.ids.take(best[at][best[at] >= 0]))
        examples.append(Example(log.user_ids[users[at]].as_py(), history, target, recommended))
    listed = best[best >= 0]
    popular = (listed < -(-size // 100)).sum() / max(len(listed), 1)
    return Shown(len(best), len(np.unique(listed)), size, float(popular), examples)


def cases_bytes(cases: pa.Table) -> bytes:
    pyarrow.parquet.write_table(cases, out := pa.BufferOutputStream(), write_page_checksum=True)
    return bytes(out.getvalue())


def read_cases(run: Path) -> pa.Table:
    try:
        return pyarrow.parquet.ParquetFile(run / CASES, page_checksum_verification=True).read()
    except (OSError, pa.ArrowException) as error:
        raise RecpodError(f"Cannot read {run / CASES}: {error}. Give a finished run.") from None

"""Batch output: a model's results for all of a run's users, or for all of a file's rows."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from recpod.io.output import check_target, write_rows
from recpod.tasks.predictor import BatchRequest, Predictor


def batch_output(
    predictor: Predictor, request: BatchRequest, out: Path | None, keep: bool
) -> list[pa.Table]:
    """Write the results to `out`, if it is given. With `keep`, they are also returned.

    Otherwise only one part is in memory at a time. A wrong `out` is refused before any work.
    """
    if out is None:
        return list(predictor.score_batch(request))
    check_target(out, list(predictor.batch_columns), request.data)
    kept = []

    def parts() -> Iterator[pa.Table]:
        for part in predictor.score_batch(request):
            if keep:
                kept.append(part)
            yield part

    write_rows(out, parts())
    return kept

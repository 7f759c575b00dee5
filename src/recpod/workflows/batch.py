"""Batch output: a model's results for all of a run's users, or for all of a file's rows."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from recpod.io.output import check_target, write_rows


def batch_output(
    results: Iterator[pa.Table],
    columns: Sequence[str],
    out: Path | None,
    keep: bool,
    data: Any = (),
) -> list[pa.Table]:
    """Write the results to `out`, if it is given. With `keep`, they are also returned.

    Otherwise only one part is in memory at a time. A wrong `out` is refused before any work, as is
    one that is part of the `data`.
    """
    if out is None:
        return list(results)
    check_target(out, list(columns), data)
    kept = []

    def parts() -> Iterator[pa.Table]:
        for part in results:
            if keep:
                kept.append(part)
            yield part

    write_rows(out, parts())
    return kept

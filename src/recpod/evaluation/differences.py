"""Two runs' paired differences on the same test cases, for each form of `cases.parquet`."""

import pyarrow as pa

from recpod.evaluation.metrics.clicks import click_differences
from recpod.evaluation.metrics.estimate import Estimate
from recpod.evaluation.metrics.ranks import SET_SIZE, rank_differences, set_differences


def of_ranks(cases: pa.Table, base: pa.Table) -> dict[str, Estimate]:
    differences = set_differences if SET_SIZE in base.column_names else rank_differences
    return differences(cases["rank"].to_numpy(), base["rank"].to_numpy(), base["user"].to_numpy())


def of_labels(cases: pa.Table, base: pa.Table) -> dict[str, Estimate]:
    differences: dict[str, Estimate] = {}
    for column in base.column_names:
        if column.startswith("logit"):
            suffix = column.removeprefix("logit")
            labels = base["label" + suffix].to_numpy()
            paired = click_differences(cases[column].to_numpy(), base[column].to_numpy(), labels)
            differences |= {metric + suffix: estimate for metric, estimate in paired.items()}
    return differences

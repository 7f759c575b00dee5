"""Figures that `recpod train` reports itself, on real logs. docs/benchmarks.md has the method."""

import argparse
import json
from collections.abc import Iterator

from harness import find_data, print_table, train_command
from recpod.evaluation.lists import NDCG

DATED_BEAUTY, KUAIRAND = "beauty-text/events.csv*", "log_standard_4_25*"
CLICKS = "--model=hstu", "--where=is_click=1"
Row = list[str]


def leads(folder: str) -> Iterator[Row]:
    """The report's first sentence: the default model against the best tuned simple method."""
    logs = {
        "Online Retail": ("online_retail.csv*",),
        "Beauty": (DATED_BEAUTY,),
        "ml-latest-small": ("ratings.csv",),
        "KuaiRand": (KUAIRAND, *CLICKS),
        "KuaiRand's visits": (KUAIRAND, *CLICKS, "--set=data.visit_gap=30m"),
    }
    yield ["", "question", "users", "best simple method", "lead", "95% interval"]
    for name, (pattern, *flags) in logs.items():
        metrics = train_command(find_data(folder, pattern), *flags)
        headline = metrics["headline"]
        question = headline["question"]
        if question == "horizon":
            question = f"{metrics['horizon']['days']:g} days"
        ends = headline["difference"], *headline["interval"]
        lead, low, high = (f"{end / headline['rival_score']:+.0%}" for end in ends)
        yield [name, question, headline["users"], headline["rival"], lead, f"{low} to {high}"]


def new_items(folder: str) -> Iterator[Row]:
    """Items that have attributes and no training event."""
    items = "--items", find_data(folder, "beauty-text/items.csv*")
    runs = {
        "the preset": ("beauty.txt*", "--preset=hstu-beauty", "--seed=1"),
        "with dates": (DATED_BEAUTY,),
        "--horizon 70d": (DATED_BEAUTY, "--horizon=70d"),
        "--split time": (DATED_BEAUTY, "--split=time"),
    }
    yield ["NDCG@10", "all targets", "known items", "new items", "95% interval", "new targets"]
    for name, (pattern, *flags) in runs.items():
        metrics = train_command(find_data(folder, pattern), *items, *flags)
        protocol, score = metrics["protocol"], metrics["test"][NDCG]
        cases, new_targets = protocol["test_cases"], protocol["targets_not_in_training"]
        row = [name, f"{score:.4f}", f"{score * cases / (cases - new_targets):.4f}", "", ""]
        if "new_items" in metrics:
            low, high = metrics["intervals"]["new_items"][NDCG]
            row[3:] = f"{metrics['new_items'][NDCG]:.4f}", f"{low:.4f} to {high:.4f}"
        yield [*row, new_targets]


def precision(folder: str) -> Iterator[Row]:
    """bfloat16, as an accelerator uses it, against float32."""
    runs = {
        "DLRM's AUC": ("sample.tsv*", "auc"),
        "HSTU's NDCG@10": ("ratings.csv", NDCG, "--split=last"),
    }
    yield ["validation", "precision", "score", "95% interval"]
    for name, (pattern, metric, *flags) in runs.items():
        for dtype in ("float32", "bfloat16"):
            setting = f"--set=hardware.precision={dtype}"
            metrics = train_command(find_data(folder, pattern), setting, *flags)
            low, high = metrics["intervals"]["validation"][metric]
            yield [name, dtype, f"{metrics['validation'][metric]:.4f}", f"{low:.3f} to {high:.3f}"]


PARTS = {part.__name__: part for part in (leads, new_items, precision)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder that holds the logs")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments, tables = parser.parse_args(), {}
    for part in arguments.parts:
        tables[part] = list(PARTS[part](arguments.data))
        print_table(tables[part])
    print(json.dumps(tables))


if __name__ == "__main__":
    main()

"""Nights of warm starts through export's gate, against a full retrain. See docs/benchmarks.md."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import recpod
from harness import print_table
from recpod.data.dataset import load_dataset
from recpod.data.events.log import EventLog
from recpod.evaluation.evaluate import sample
from recpod.evaluation.lists import Targets, lead
from recpod.io.cells.times import isoformat
from recpod.io.settings import DataConfig
from recpod.schema import SECOND, SECONDS_A_DAY
from recpod.tasks.next_item.evaluation.evaluator import Cases
from recpod.tasks.next_item.evaluation.list_cases import ListCases

DAY, LATER_DAYS, SINGLE_EVENTS = SECONDS_A_DAY * SECOND, 14, 10_000


def midnights(log: EventLog, nights: int) -> list[int]:
    """The first run's, and then one after each day that has events. The last days stay unseen."""
    days = np.unique(log.times // DAY)
    days = days[days < days[-1] - LATER_DAYS]
    if len(days) <= 2 * nights:
        sys.exit(f"The log is too short for {nights} nights.")
    return ((days[-nights - 1 :] + 1) * DAY).tolist()


def train(data: str, out: Path, until: int, warm_start: Path | None = None) -> float:
    """The processor's seconds, over all threads."""
    began = time.process_time()
    recpod.train(data, out, warm_start=warm_start, settings={"data.until": isoformat(until)})
    return time.process_time() - began


def passes_gate(run: Path, models: Path) -> bool:
    try:
        recpod.export(run, models, "shop", delta=True)
    except recpod.RecpodError as error:
        print(error, file=sys.stderr)
        return False
    return True


def later_leads(log: EventLog, start: int, runs: dict[str, Path]) -> dict[str, dict]:
    """Each served model against the first, on the days after `start`."""
    is_later = (log.times >= start) & (log.times < start + LATER_DAYS * DAY)
    is_case = is_later & ~log.is_guest[log.users]
    events = np.flatnonzero(is_case if log.is_target is None else is_case & log.is_target)
    earlier = np.bincount(log.users[log.times < start], minlength=len(log.user_ids))
    returning = events[earlier[log.users_at(events)] > 0]
    ends = (log.starts[:-1] + earlier)[log.users_at(returning)]
    lists, singles = ListCases.of(log, returning, ends, len(ends)), sample(events, SINGLE_EVENTS)
    ranks = {}
    for name, run in runs.items():
        ranker = recpod.load(run).evaluator(log, DataConfig()).ranker
        single_ranks = Cases.of(log, singles, ranker.catalogue).ranks(ranker.scorer)
        ranks[name] = ranker.ranks(lists), single_ranks
    targets = {
        "lists": Targets(lists.lists, lists.people, lists.is_repeat()),
        "events": Targets(np.arange(len(singles)), log.people[log.users_at(singles)], singles < 0),
    }
    first = next(iter(ranks.values()))
    return {
        name: dict(zip(targets, map(lead, targets.values(), ranks[name], first), strict=True))
        for name in runs
    }


def measure(data: str, folder: Path, nights: int) -> dict:
    log = load_dataset(data, DataConfig(), "events").content
    if log.times is None:
        sys.exit(f"{data} has no times.")
    moments, models = midnights(log, nights), Path(tempfile.mkdtemp(dir=folder))
    runs = [folder / f"night-{night}" for night in range(nights + 1)]
    seconds, refused = [], []
    for run, before, until in zip(runs, [None, *runs], moments, strict=False):
        seconds.append(train(data, run, until, before))
        if not passes_gate(run, models):
            refused.append(run.name)
    full_seconds = train(data, folder / "full", moments[-1])
    if not passes_gate(folder / "full", models):
        refused.append("full")
    compared = {"a full retrain": folder / "full", "warm starts": runs[-1], "no retrain": runs[0]}
    return {
        "refused": refused,
        "full_seconds": full_seconds,
        "warm_seconds": float(np.median(seconds[1:])),
        "leads": later_leads(log, moments[-1], compared),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--nights", type=int, default=30)
    parser.add_argument("--keep", type=Path, help="a folder to keep the runs in")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.keep or Path(temporary)
        folder.mkdir(exist_ok=True)
        results = measure(arguments.data, folder, arguments.nights)
    cell = "{score:.4f}, {difference:+.4f} [{interval[0]:+.4f}, {interval[1]:+.4f}]"
    rows = [
        [name, *(cell.format(**scores) for scores in leads.values())]
        for name, leads in results["leads"].items()
    ]
    print_table([["NDCG@10, less a full retrain's", "the next days", "the next event"], *rows])
    print(json.dumps(results))
    if results["refused"]:
        sys.exit(f"The gate refused {', '.join(results['refused'])}.")


if __name__ == "__main__":
    main()

"""Completing Online Retail's later invoices: `similar` against item-kNN and EASE over invoices.

docs/benchmarks.md has the method.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse

import recpod
from harness import find_data, print_table

K, GIVEN = 10, (1, 3)
DISCOUNTS = 1 / np.log2(np.arange(K) + 2)
PENALTIES, NEIGHBOURS = (100, 300, 1000, 3000), (50, 100, 500, 5000)
Cases = list[tuple[list[str], set[str]]]
Lister = Callable[[list[str]], list[str]]


def cases_of(lines: pd.DataFrame, given: int) -> Cases:
    """Random items of each invoice, and the rest of it."""
    random = np.random.default_rng(given)
    invoices = lines[lines.Quantity > 0].groupby("InvoiceNo").StockCode.unique()
    shuffled = [
        random.permutation(list(items)).tolist() for items in invoices if len(items) > given
    ]
    return [(items[:given], set(items[given:])) for items in shuffled]


def gains(lister: Lister, cases: Cases) -> np.ndarray:
    return np.array(
        [
            DISCOUNTS @ [item in rest for item in lister(basket)] / DISCOUNTS[: len(rest)].sum()
            for basket, rest in cases
        ]
    )


class Invoices:
    """The two peers, written plainly and with no cap on items."""

    def __init__(self, lines: pd.DataFrame) -> None:
        bought = lines[lines.Quantity > 0].drop_duplicates(["InvoiceNo", "StockCode"])
        columns, self._items = pd.factorize(bought.StockCode)
        places = pd.factorize(bought.InvoiceNo)[0], columns
        matrix = scipy.sparse.csr_array((np.ones(len(bought), np.float32), places))
        self._shared = (matrix.T @ matrix).toarray()

    def item_knn(self, neighbours: int) -> Lister:
        norms = np.sqrt(self._shared.diagonal())
        cosines = self._shared / np.outer(norms, norms)
        np.fill_diagonal(cosines, 0)
        least = np.sort(cosines, axis=1)[:, -min(neighbours, len(cosines)), None]
        return self._lister(cosines * (cosines >= least))

    def ease(self, penalty: int) -> Lister:
        inverse = np.linalg.inv(self._shared + penalty * np.eye(len(self._items), dtype=np.float32))
        return self._lister(-inverse / inverse.diagonal())

    def _lister(self, effects: np.ndarray) -> Lister:
        def lister(basket: list[str]) -> list[str]:
            known = self._items.get_indexer(basket)
            scores = effects[known[known >= 0]].sum(0) + 1e-9 * self._shared.diagonal()
            scores[known[known >= 0]] = -np.inf
            return list(self._items[np.argsort(-scores)[:K]])

        return lister


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder that holds online_retail.csv")
    parser.add_argument("--keep", type=Path, help="a folder for the run, which is used again")
    arguments = parser.parse_args()
    texts = dict.fromkeys(("InvoiceNo", "StockCode", "CustomerID"), str)
    lines = pd.read_csv(find_data(arguments.data, "online_retail.csv*"), dtype=texts)
    times = pd.to_datetime(lines.InvoiceDate)
    is_early, is_past = (times < times.quantile(share) for share in (0.8, 0.9))
    with tempfile.TemporaryDirectory() as temporary:
        run = (arguments.keep or Path(temporary)) / "run"
        if not (run / "metrics.json").exists():
            recpod.train(lines[is_past], run)
        model = recpod.load(run)
        early, past, results = Invoices(lines[is_early]), Invoices(lines[is_past]), {}
        peers = {"item-kNN": (Invoices.item_knn, NEIGHBOURS), "EASE": (Invoices.ease, PENALTIES)}
        for given in GIVEN:
            validation = cases_of(lines[is_past & ~is_early], given)
            test = cases_of(lines[~is_past], given)
            ours = gains(lambda basket: [i["id"] for i in model.similar(basket)["items"]], test)
            row = results[f"{given} given"] = {"invoices": len(test), "recpod": ours.mean()}
            for name, (fit, settings) in peers.items():
                scores = {value: gains(fit(early, value), validation).mean() for value in settings}
                theirs = gains(fit(past, max(scores, key=scores.__getitem__)), test)
                row[name] = theirs.mean()
                row[f"± of the lead over {name}"] = 1.96 * (ours - theirs).std() / len(test) ** 0.5
    rows = ([case, *(f"{value:.4g}" for value in row.values())] for case, row in results.items())
    print_table([["NDCG@10", *row], *rows])
    ratio = min(row["recpod"] / row[name] for row in results.values() for name in peers)
    print(json.dumps({"ratio": ratio, **results}))


if __name__ == "__main__":
    main()

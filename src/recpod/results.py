"""Most calls return a dict that can also be viewed as a table.

Index a result like any dict, or convert it with `to_pandas()` or `to_arrow()`. A notebook shows it
as a table. The result's class decides what the rows are.
"""

import html
from collections.abc import Iterator, Mapping
from typing import Any

Row = dict[str, Any]
_SHOWN_ROWS = 40


class Result(dict[str, Any]):
    """The base class of all results. Its table has a row for each entry of the dict."""

    def to_pandas(self) -> Any:
        """Return the table as a pandas data frame."""
        return self.to_arrow().to_pandas()

    def to_arrow(self) -> Any:
        """Return the table as an Arrow table. `polars.from_arrow` converts that to Polars."""
        import pyarrow as pa

        rows = list(self._rows())
        return pa.table({name: [row.get(name) for row in rows] for name in _columns(rows)})

    def _rows(self) -> Iterator[Row]:
        return ({"name": name, "value": str(value)} for name, value in self.items())

    def _repr_html_(self) -> str:
        rows = list(self._rows())
        names = _columns(rows)
        cells = [[_cell(row.get(name)) for name in names] for row in rows[:_SHOWN_ROWS]]
        more = _paragraph(f"to_pandas() has all {len(rows):,} rows.")
        return _table([names, *cells]) + (more if len(rows) > _SHOWN_ROWS else "")


class Items(Result):
    """The result of `recommend` and `similar`. It has a row for each item, best first."""

    def _rows(self) -> Iterator[Row]:
        return ({"rank": rank, **item} for rank, item in enumerate(self["items"], 1))


class Candidates(Items):
    """The result of `rank`. It has a row for each candidate, and a column for each action."""

    def _rows(self) -> Iterator[Row]:
        for row in super()._rows():
            chances = row.pop("probabilities")
            yield row | dict(zip(self["actions"], chances, strict=True))


class Scores(Result):
    """The result of `train` and `evaluate`. It has a row for each question, model and metric, with
    the test score and its 95% interval."""

    def _rows(self) -> Iterator[Row]:
        from recpod.evaluation.lists import QUESTIONS

        parts = {name: self[name] for name in QUESTIONS if name in self}
        parts |= {"single_cases": self} if "test" in self else {}
        for question, part in parts.items():
            spans = part["intervals"]
            yield from _score_rows(question, self["model"], part["test"], spans["test"])
            for name, scores in part["baselines"].items():
                if name != self["model"]:
                    yield from _score_rows(question, name, scores, spans["baselines"][name])
        if given := self.get("given"):
            yield from _score_rows("horizon", "given", given["test"], given["intervals"]["test"])

    def _repr_html_(self) -> str:
        from recpod.evaluation.report import given_lists_wording, list_wording, wording

        if "given" in self:
            sentences, tables = given_lists_wording.verdict(self), [given_lists_wording.table(self)]
        else:
            sentences, tables = list_wording.headline(self), list(list_wording.tables(self))
        parts = list(map(_paragraph, sentences))
        parts += [_paragraph(f"{title}. {note}") + _table(rows) for title, rows, note in tables]
        if "test" in self:
            parts += [_paragraph(wording.single_scores_title(self) or "")]
            parts += [_table(wording.score_rows(self))]
        return "".join(parts)


class Comparison(Result):
    """The result of `compare`. It has a row for each run and metric, with the difference from the
    first run and the interval of that difference."""

    def _rows(self) -> Iterator[Row]:
        for run in self["runs"]:
            named = {"run": run["run"], "model": run["model"]}
            if lead := run.get("horizon"):
                low, high = lead.get("interval", (None, None))
                row = {"question": "horizon", "metric": lead["metric"], "value": lead["score"]}
                yield named | row | {"difference": lead.get("difference"), "low": low, "high": high}
            for metric, value in run["test"].items():
                low, high = run.get("intervals", {}).get(metric, (None, None))
                change = run.get("difference", {}).get(metric)
                row = {"question": "single_cases", "metric": metric, "value": value}
                yield named | row | {"difference": change, "low": low, "high": high}


class Trials(Result):
    """The result of `tune`. It has a row for each trial, with its validation score and settings."""

    def _rows(self) -> Iterator[Row]:
        for trial in self["trials"]:
            facts = {name: trial[name] for name in ("number", "end", "score", "seconds")}
            yield facts | self["defaults"] | trial["settings"]


def _score_rows(
    question: str, model: str, scores: Mapping[str, float], spans: Mapping[str, list[float]]
) -> Iterator[Row]:
    for metric, value in scores.items():
        low, high = spans[metric]
        row = {"question": question, "model": model, "metric": metric}
        yield row | {"value": value, "low": low, "high": high}


def _columns(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _cell(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)


def _paragraph(text: str) -> str:
    return f"<p>{html.escape(text)}</p>"


def _table(rows: list[list[str]]) -> str:
    """The first row is the heading. The class keeps Jupyter from reading prices as formulas."""

    def line(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    head, body = line("th", rows[0]), "".join(line("td", row) for row in rows[1:])
    return f'<table class="tex2jax_ignore"><thead>{head}</thead><tbody>{body}</tbody></table>'

"""A Markdown page under construction."""

import re
import textwrap
from collections.abc import Iterable, Sequence

_NOTICE = "<!-- `make reference` writes this page from the code. Do not edit it by hand. -->"
_EXAMPLE = re.compile(r"(?<=\n\n)    .*(?:\n+    .*)*")


class Page:
    """`undescribed` collects the names of everything that the code does not describe."""

    def __init__(self, title: str, introduction: str = "") -> None:
        self._blocks = [_NOTICE, f"# {title}"]
        self.add(introduction.strip())
        self.undescribed: list[str] = []

    def add(self, *blocks: str) -> None:
        self._blocks += filter(None, blocks)

    def add_list(self, entries: Iterable[str]) -> None:
        self.add("\n".join(f"- {entry}" for entry in entries))

    def add_table(self, heading: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        lines = [heading, ["---"] * len(heading), *rows]
        self.add("\n".join(f"| {' | '.join(cells)} |" for cells in lines))

    def describe(self, name: str, docstring: str | None) -> str:
        """A docstring as Markdown. Its indented examples become blocks of code."""
        if not docstring:
            self.undescribed.append(name)
            return ""
        text = _EXAMPLE.sub(_example, docstring)
        return text.replace("](docs/", "](../")

    def describe_inline(self, name: str, docstring: str | None) -> str:
        return " ".join(self.describe(name, docstring).split())

    def text(self) -> str:
        return "\n\n".join(self._blocks) + "\n"


def code(text: str, language: str = "python") -> str:
    return f"```{language}\n{text}\n```"


def _example(match: re.Match[str]) -> str:
    sets_a_variable = re.match(" +[A-Z_]+=", match[0])
    return code(textwrap.dedent(match[0]), "sh" if sets_a_variable else "python")


def in_words(words: Iterable[str], conjunction: str = "and") -> str:
    *others, last = words
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def names_in_words(names: Iterable[object], conjunction: str = "and") -> str:
    return in_words((f"`{name}`" for name in names), conjunction)

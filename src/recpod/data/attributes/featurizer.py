"""From an item's cells to its row of numbers, in the same way for a file and for a new item."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.data.attributes.columns import Attribute, Values
from recpod.data.attributes.hashing import SLOTS
from recpod.data.attributes.sentence_model import ModelSource
from recpod.data.attributes.text import TextEncoder, joined_text
from recpod.io.column_names import plain
from recpod.io.frame import Column, Frame

TITLE = "title"
TITLE_NAMES = (TITLE, "name", "productname", "itemname", "description")


@dataclass(frozen=True)
class Featurizer:
    attributes: Sequence[Attribute]
    text: TextEncoder | None
    title: str | None
    """The file's name for the column of titles."""

    @property
    def kinds(self) -> dict[str, str]:
        """That of each column that is used."""
        kinds = {attribute.name: attribute.kind for attribute in self.attributes}
        return kinds | dict.fromkeys(self.text.columns if self.text else (), "text")

    def rows(self, count: int, parsed: Sequence[Values], text: np.ndarray | None) -> np.ndarray:
        """From the values of each attribute, and the vectors of the text."""
        slots = np.zeros((count, SLOTS), np.float32)
        pairs = zip(self.attributes, parsed, strict=True)
        blocks = [attribute.encode(values, slots) for attribute, values in pairs]
        return np.hstack([slots, *blocks, *([] if text is None else [text])], dtype=np.float16)

    def rows_of_new_items(self, cells: pa.Table) -> np.ndarray:
        """A column that `cells` lacks is empty, and one that is not used is ignored.

        But an item with none of the text columns is read by any title or description that it has.
        """
        frame = Frame(cells, "the new items", lambda row: f"Item {row + 1}")

        def column(name: str) -> Column:
            if name == self.title and frame.has(TITLE):
                name = TITLE
            if frame.has(name):
                return frame.column(name)
            return Column(name, pa.nulls(len(cells), pa.large_string()), frame.locate)

        parsed = [attribute.parse_sent(column(attribute.name)) for attribute in self.attributes]
        if self.text is None:
            return self.rows(len(cells), parsed, None)
        texts = joined_text([column(name) for name in self.text.columns])
        if others := [frame.column(name) for name in frame.names if plain(name) in TITLE_NAMES]:
            texts = pc.if_else(pc.equal(texts, ""), joined_text(others), texts)
        return self.rows(len(cells), parsed, self.text.encode(texts))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """What is no array is JSON, under `layout`."""
        layout = {
            "attributes": [(a.name, a.kind, a.spelling) for a in self.attributes],
            "text": self.text and (self.text.columns, self.text.source),
            "title": self.title,
        }
        parts = {str(number): attribute.arrays for number, attribute in enumerate(self.attributes)}
        parts["text"] = self.text.arrays if self.text else {}
        arrays = {f"{part}/{n}": array for part in parts for n, array in parts[part].items()}
        return arrays | {"layout": np.frombuffer(json.dumps(layout).encode(), np.uint8)}

    @staticmethod
    def from_arrays(arrays: Mapping[str, np.ndarray]) -> "Featurizer":
        def under(prefix: str) -> dict[str, np.ndarray]:
            return {n.removeprefix(prefix): a for n, a in arrays.items() if n.startswith(prefix)}

        layout, text = json.loads(arrays["layout"].tobytes()), None
        attributes = [
            Attribute(name, kind, spelling, under(f"{number}/"))
            for number, (name, kind, spelling) in enumerate(layout["attributes"])
        ]
        if layout["text"]:
            columns, source = layout["text"]
            text = TextEncoder(columns, source and ModelSource(*source), under("text/"))
        return Featurizer(attributes, text, layout["title"])

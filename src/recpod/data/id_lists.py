"""A file of item ids, for an allow list or a block list."""

import csv
import re
from pathlib import Path

from recpod.config import decode_text_file
from recpod.data.items import read_items
from recpod.errors import RecpodError
from recpod.io.settings import ItemsConfig

_PLAIN_SUFFIXES = ("", ".txt", ".csv", ".tsv", ".list")
_QUOTED = re.compile(r'"(?:[^"]|"")*"')


def read_id_list(path: Path) -> list[str]:
    """One id on each line, one line of ids, or any table that `--items` would take.

    A single column is never searched for a header, which could lose its first id. A header is then
    one more id that no item has.
    """
    if path.suffix.lower() in _PLAIN_SUFFIXES:
        try:
            lines = [
                line for line in decode_text_file(path.read_bytes()).splitlines() if line.strip()
            ]
            separators = re.findall("[,;\t]", _QUOTED.sub("", "\n".join(lines)))
            if len(lines) < 2 or not separators:
                rows = csv.reader(lines, delimiter=[*separators, ","][0], skipinitialspace=True)
                return [cell.strip() for row in rows for cell in row if cell.strip()]
        except UnicodeError:
            raise RecpodError(f"{path} is not UTF-8 text. Save it as that.") from None
        except csv.Error as error:
            raise RecpodError(f"{path} is not a list of ids: {error}.") from None
    return read_items(path, ItemsConfig(attributes=False), "id").ids.to_pylist()

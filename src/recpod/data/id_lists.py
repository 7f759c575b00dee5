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
    """One id on each line, one line of ids, or a table whose header names the column of ids.

    A single column is never searched for a header, which could lose its first id. A header is then
    one more id that no item has.
    """
    first_line = None
    if path.suffix.lower() in _PLAIN_SUFFIXES:
        try:
            lines = [
                line for line in decode_text_file(path.read_bytes()).splitlines() if line.strip()
            ]
            separators = re.findall("[,;\t]", _QUOTED.sub("", "\n".join(lines)))
            if len(lines) < 2 or not separators:
                rows = csv.reader(lines, delimiter=[*separators, ","][0], skipinitialspace=True)
                return [cell.strip() for row in rows for cell in row if cell.strip()]
            first_line = lines[0]
        except UnicodeError:
            raise RecpodError(f"{path} is not UTF-8 text. Save it as that.") from None
        except csv.Error as error:
            raise RecpodError(f"{path} is not a list of ids: {error}.") from None
    ids = read_items(path, ItemsConfig(attributes=False), "id").ids.to_pylist()
    if first_line and ids[0] in (cell.strip(' "') for cell in re.split("[,;\t]", first_line)):
        raise RecpodError(
            f"{path} has several values on a line, which may or may not all be ids. Put one id on "
            "each line, or add a header that calls their column id."
        )
    return ids

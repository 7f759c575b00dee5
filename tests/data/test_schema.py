import numpy as np
import pytest

import recpod
from recpod import RecpodError
from recpod.data import kinds
from recpod.data.dataset import load_dataset
from recpod.data.events import columns, reading
from recpod.data.prepare import events
from recpod.io.cells.values import to_numbers
from recpod.io.settings import DataConfig, ItemsConfig
from recpod.schema import Field

ROWS = np.arange(90)
LOG = {"user": ROWS % 7, "item": ROWS * ROWS % 11, "rating": ROWS % 5, "time": 10**9 + ROWS % 13}


def test_the_schema_of_an_event_log_names_its_columns():
    dataset = load_dataset(LOG, DataConfig(actions=("rating>2", "rating=0")))
    assert dataset.schema == (
        Field("users", "id", of="user"),
        Field("items", "id", table="items"),
        Field("times", "time"),
        Field("actions", "outcome", count=2),
    )
    assert list(dataset.content.columns) == ["items", "times", "actions"]


def test_the_schema_of_labelled_rows_has_the_names_of_the_file():
    table = {"click": [0, 1], "price": [1.5, 2], "shop": ["a", "b"], "tags": [["x"], ["y", "z"]]}
    assert load_dataset(table, DataConfig()).schema == (
        Field("click", "outcome"),
        Field("price", "number", table="price"),
        Field("shop", "id", table="shop"),
        Field("tags", "bag", table="tags"),
    )


def test_a_further_column_needs_only_a_field_and_its_values(tmp_path, monkeypatch):
    def schema(roles, config):
        return (*columns.event_schema(roles, config), Field("price", "number"))

    def parse(frame, *rules):
        parsed = columns.parse_events(frame, *rules)
        parsed.values["price"] = to_numbers(frame.column("item")) / 2
        return parsed

    shaping = {"duplicates": "all", "min_item_events": 2, "visit_gap": "2s", "ties": "shuffle"}
    without = load_dataset(LOG, DataConfig(**shaping))
    for module in (kinds, events):
        monkeypatch.setattr(module, "event_schema", schema)
    for module in (reading, events):
        monkeypatch.setattr(module, "parse_events", parse)
    recpod.prepare(LOG, tmp_path, settings={"data": shaping})
    whole, stored = (load_dataset(data, DataConfig(**shaping)) for data in (LOG, tmp_path))
    assert stored.summary == whole.summary != without.summary
    log = stored.content
    np.testing.assert_array_equal(log.items, without.content.items)
    items = log.item_ids.take(log.items).cast("int64")
    np.testing.assert_array_equal(2 * log.columns["price"], items)


def test_labelled_rows_take_no_actions():
    with pytest.raises(RecpodError, match="data.actions.* are for event logs"):
        load_dataset({"label": [0, 1], "x": [1, 2]}, DataConfig(actions=("x>1",)), "rows")


@pytest.mark.parametrize(
    "setting", [{"split": "time"}, {"visit_gap": "1h"}, {"user_col": "a"}, {"timezone": "CET"}]
)
def test_an_item_file_refuses_the_settings_of_a_log(setting):
    with pytest.raises(RecpodError, match=f"items.{next(iter(setting))} means nothing"):
        ItemsConfig(**setting)

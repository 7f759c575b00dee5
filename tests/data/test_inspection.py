import pytest

import recpod
from recpod import RecpodError
from recpod.cli.output import inspection

LOG = {"user_id": [1, 1, None], "item_id": ["7.0", "8.0", "7.0"], "rating": [5, 1, 4]}
LOG |= {"session": [5, 5, 6], "date": ["14 Nov 2023", "15 Nov 2023", "16 Nov 2023"]}
ITEMS = {
    "item_id:token": [7, 9],
    "movie_title:token_seq": ["Film one", "Film two"],
    "class:token_seq": ["War Drama", "Drama"],
    "code:token": [3, 4],
}


def test_rows_are_shown_as_they_were_understood():
    assert "preview" not in recpod.inspect(LOG)
    assert recpod.inspect(LOG, rows=1)["preview"] == [
        {"user": "1", "item": "7", "time": "2023-11-14T00:00:00Z", "target": True},
        {"user": "1", "item": "8", "time": "2023-11-15T00:00:00Z", "target": False},
        {"user": "guest 6", "item": "7", "time": "2023-11-16T00:00:00Z", "target": True},
    ]


def test_files_of_items_and_of_users_are_matched_with_the_data():
    report = recpod.inspect(LOG, items=ITEMS, users={"id": [1, 2], "age": ["30,5", "41"]})
    items, users = report["item_file"], report["user_file"]
    assert items["attributes"] == {"class:token_seq": "multi_hot"}
    assert list(items["preview"][0].values()) == ["7", "Film one", ["War", "Drama"]]
    assert (items["matched"], items["lacking"], users["matched"], users["lacking"]) == (1, 1, 1, 0)
    assert users["preview"][0] == {"id": "1", "age": 30.5}
    text = "\n".join(inspection(report))
    assert "ignored: code:token" in text and "[War, Drama]" in text


def test_labelled_rows_are_matched_by_their_column_of_ids():
    rows = {"click": [0, 1], "who": ["a", "b"]}
    users = {"key": ["a", "c"], "age": [30, 41]}
    with pytest.raises(RecpodError, match="Name it with `user_col`"):
        recpod.inspect(rows, users=users)
    report = recpod.inspect(rows, users=users, user_col="who", settings={"users.user_col": "key"})
    assert report["user_file"]["matched"] == 1
    with pytest.raises(RecpodError, match="`users` has none of the ids"):
        recpod.inspect(rows, users=users, user_col="who", settings={"users.user_col": "age"})


def test_an_item_file_with_several_rows_an_item_that_disagree_is_refused():
    long = {"item_id": [7, 8] * 20, "title": ["Tea", "Jam"] * 20, "tag": list("abcde") * 8}
    with pytest.raises(RecpodError, match="several rows, which differ in tag"):
        recpod.inspect(LOG, items=long)
    report = recpod.inspect(LOG, items=long, settings={"items.ignore_cols": "tag"})
    assert report["item_file"]["rows"] == 2

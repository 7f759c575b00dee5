"""JSON objects that hold their own checksum."""

import hashlib
import json

import xxhash

from recpod.fs.seals import Seal, sha256


def test_the_checksum_is_of_the_other_fields_in_sorted_order():
    value, text = {"b": [1], "a": "x"}, b'{"a": "x", "b": [1]}'
    assert Seal("seal").add(value)["seal"] == xxhash.xxh3_64_hexdigest(text)
    sealed = Seal("sha256", sha256).add({**value, "sha256": "an earlier one"})
    assert sealed == {**value, "sha256": hashlib.sha256(text).hexdigest()}


def test_a_seal_survives_storing_and_no_change():
    seal = Seal("seal")
    stored = json.loads(json.dumps(seal.add({"rows": (1, 2)}), indent=2))
    assert seal.is_intact(stored)
    assert not seal.is_intact({**stored, "rows": [1, 3]})
    assert not seal.is_intact({**stored, "more": None})
    assert not seal.is_intact({"rows": [1, 2]})

"""JSON objects that hold a checksum of themselves, so that any change to one is noticed."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import xxhash


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@dataclass(frozen=True)
class Seal:
    """The checksum is stored under `field`, and covers all other fields, in any order or layout."""

    field: str
    digest: Callable[[bytes], str] = xxhash.xxh3_64_hexdigest

    def add(self, value: Mapping[str, Any]) -> dict[str, Any]:
        """A copy of `value` with its checksum."""
        return {**value, self.field: self._checksum(value)}

    def is_intact(self, value: Mapping[str, Any]) -> bool:
        return value.get(self.field) == self._checksum(value)

    def _checksum(self, value: Mapping[str, Any]) -> str:
        body = {name: item for name, item in value.items() if name != self.field}
        return self.digest(json.dumps(body, sort_keys=True).encode())

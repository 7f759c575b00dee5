"""The result of one check."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    name: str
    status: Literal["ok", "note", "failed"]
    detail: str
    remedy: str | None = None

    def as_dict(self) -> dict[str, str | None]:
        """As `recpod.doctor` returns it."""
        return {
            "name": self.name,
            "status": self.status,
            "found": self.detail,
            "remedy": self.remedy,
        }

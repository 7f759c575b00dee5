"""What a model, or an earlier run, has settled about data before it is read."""

from dataclasses import replace
from typing import NamedTuple

from recpod.errors import RecpodError, suggest
from recpod.io.cells.id_normalization import Spellings
from recpod.io.column_names import plain
from recpod.io.evidence.assign import assign_roles
from recpod.io.frame import Frame
from recpod.io.roles import Kind, Roles, find_column
from recpod.io.settings import DataConfig


class Expected(NamedTuple):
    kind: Kind | None = None
    roles: Roles | None = None
    spellings: Spellings | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """Column names that mark a header."""
        return (*self.roles.required, *self.roles.features) if self.roles else ()

    def roles_in(self, sample: Frame, config: DataConfig) -> Roles:
        if self.roles:
            return _kept_roles(sample, self.roles)
        return assign_roles(sample, config, self.kind)


NOTHING_EXPECTED = Expected()


def _kept_roles(frame: Frame, earlier: Roles) -> Roles:
    """The roles of an earlier run, under this data's names. It may lack sessions and outcomes."""

    def find(name: str) -> str:
        return find_column(frame, name, "The earlier run's columns")

    for name in (*earlier.features, *earlier.other_labels):
        if not frame.has(name):
            raise RecpodError(
                f"{frame.source} lacks the earlier run's column {name!r}. "
                f"{suggest(name, frame.names)}"
            )
    single = ("user", "item", "time", "clock", "label", "weight")
    named = {role: find(name) for role in single if (name := getattr(earlier, role))}
    by_plain_name = {plain(name): name for name in frame.names}
    outcomes = (by_plain_name.get(plain(name)) for name in earlier.outcomes)
    session = earlier.session and by_plain_name.get(plain(earlier.session))
    return replace(earlier, **named, session=session, outcomes=tuple(filter(None, outcomes)))  # type: ignore[arg-type]

"""One user's stored events. docs/formats.md has the encoding."""

import bisect
import hashlib
from collections import Counter

import msgspec

from recpod.data.horizon import VISIT_GAP
from recpod.inference.live import Event, History, Use


class Record(msgspec.Struct, array_like=True, gc=False):
    """Each list has an entry for each event, oldest first."""

    user: str = ""
    """Empty while there are no events, so that an erased user's id is gone too."""
    was_erased: bool = False
    items: list[str] = []
    seconds: list[int] = []
    uses: list[int] = []
    ids: list[str] = []
    columns: list[str] = []

    def add(self, event: Event) -> bool:
        """Returns whether it counts towards the trends. As in training, that is once a visit."""
        place = bisect.bisect_right(self.seconds, event.second)
        visit = slice(bisect.bisect_left(self.seconds, event.second - VISIT_GAP), place)
        is_repeat = (event.item, Use.TARGET) in zip(
            self.items[visit], self.uses[visit], strict=True
        )
        self.insert(event)
        return event.use == Use.TARGET and not is_repeat

    def insert(self, event: Event) -> None:
        place = bisect.bisect_right(self.seconds, event.second)
        self.user = event.user
        self.items.insert(place, event.item)
        self.seconds.insert(place, event.second)
        self.uses.insert(place, event.use)
        self.ids.insert(place, event.id)
        self.columns.insert(place, event.columns)

    def trim(self, most: int, earliest: int | None) -> bool:
        """Keep the `most` latest events, and none before `earliest`. Returns whether any went."""
        first = first_kept(self.seconds, most, earliest)
        if first:
            for column in (self.items, self.seconds, self.uses, self.ids, self.columns):
                del column[:first]
            self.user = self.user if self.items else ""
        return first > 0

    def events(self) -> list[Event]:
        columns = self.items, self.seconds, map(Use, self.uses), self.ids, self.columns
        return [Event(self.user, *values) for values in zip(*columns, strict=True)]

    def history(self) -> History:
        """The events that a model reads."""
        if Use.LEFT_OUT not in self.uses:
            return History(self.items, self.seconds)
        kept = [place for place, use in enumerate(self.uses) if use != Use.LEFT_OUT]
        return History([self.items[p] for p in kept], [self.seconds[p] for p in kept])


encode = msgspec.msgpack.encode
_decoder = msgspec.msgpack.Decoder(Record)


def decode(stored: bytes | None) -> Record:
    return Record() if stored is None else _decoder.decode(stored)


def key_of(id_: str) -> bytes:
    return hashlib.blake2b(id_.encode(), digest_size=16).digest()


def first_kept(seconds: list[int], most: int, earliest: int | None) -> int:
    too_old = 0 if earliest is None else bisect.bisect_left(seconds, earliest)
    return max(len(seconds) - most, too_old)


def not_among(history: History, others: History) -> list[int]:
    """The places of the events that `others` lacks. Events with one item and second are alike."""
    unmatched, places = Counter(zip(*others, strict=True)), []
    for place, event in enumerate(zip(*history, strict=True)):
        if unmatched[event]:
            unmatched[event] -= 1
        else:
            places.append(place)
    return places


def merged(earlier: History, later: History) -> History:
    """An event that both have counts once, as after a run has trained on exported events."""
    if not earlier.items or not later.items or earlier.seconds[-1] < later.seconds[0]:
        return History(earlier.items + later.items, earlier.seconds + later.seconds)
    places = not_among(later, earlier)
    items = earlier.items + [later.items[place] for place in places]
    seconds = earlier.seconds + [later.seconds[place] for place in places]
    order = sorted(range(len(items)), key=seconds.__getitem__)
    return History([items[place] for place in order], [seconds[place] for place in order])

"""Updates from Kafka, in HPS's message format.

Each table's offsets are stored with its rows, in the same record of its log. So a message takes
effect exactly once, whatever is killed and however many processes follow the same topics.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from recpod.errors import RecpodError, import_extra
from recpod.store import updates
from recpod.store.changes import NO_KEYS, Update, merged
from recpod.store.locks import PATIENCE
from recpod.store.spec import TableSpec, name_of_tag, tag_of
from recpod.store.table import Table

kafka = import_extra("confluent_kafka", "kafka")
log = logging.getLogger(__name__)

BROKER_SECONDS = 10.0
_MESSAGES_AT_ONCE = 256
_COMPLAINTS = 64
_POLL_SECONDS = 0.1
_DISCOVERY_SECONDS = 5.0
_DEFAULTS = {"group.id": "recpod", "log_level": 0, "fetch.wait.max.ms": 100}
_FORCED = {"enable.auto.commit": False, "auto.offset.reset": "error", "enable.partition.eof": True}
Place = tuple[str, int]
"""A topic and a partition."""
T = TypeVar("T")


class Message(Protocol):
    """A message that confluent_kafka has delivered without an error."""

    def partition(self) -> int: ...

    def offset(self) -> int: ...

    def key(self) -> bytes | None: ...

    def value(self) -> bytes | None: ...


class Tables(Protocol):
    """A store, as a feed uses it."""

    def names(self) -> list[str]: ...

    def table(self, name: str) -> Table: ...


def parse(spec: TableSpec, payload: bytes | None) -> Update:
    """`HCTR`, the bytes of a vector, and pairs of a key and its vector. A beacon has no pairs."""
    if payload is None or len(payload) < 8 or payload[:4] != b"HCTR":
        raise RecpodError("it does not start with HCTR and a size.")
    size = int.from_bytes(payload[4:8], "little")
    pair = spec.key_bytes + 4 * spec.width
    if len(payload) > 8 and size != 4 * spec.width:
        raise RecpodError(f"its vectors have {size} bytes, and the table's {4 * spec.width}.")
    if (len(payload) - 8) % pair:
        raise RecpodError(f"it is torn: {len(payload) - 8:,} bytes are not pairs of {pair}.")
    pairs = np.frombuffer(
        payload, [("key", spec.key_type), ("row", "<f4", (spec.width,))], offset=8
    )
    keys = pairs["key"].astype(np.int64)
    return Update(keys, spec.encode(keys, pairs["row"]), NO_KEYS)


class Feed:
    """Applies each table's Kafka topic, `hps_et.MODEL.TABLE`. `Store.follow` starts one.

    If an error has stopped the feed, the attribute `error` holds it.
    """

    def __init__(
        self,
        store: Tables,
        brokers: str,
        tables: Sequence[str] | None,
        skip_bad: bool = False,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self._store, self._brokers, self._skip_bad = store, brokers, skip_bad
        self._tables = None if tables is None else [store.table(name).name for name in tables]
        self._counts = dict.fromkeys(("messages", "rows", "skipped", "gaps"), 0)
        self._next: dict[Place, int] = {}
        self._identities: dict[str, str] = {}
        self._stopping = threading.Event()
        self._discover_at = 0.0
        self.error: Exception | None = None
        self._complaints = deque[Any](maxlen=_COMPLAINTS)
        settings = {**_DEFAULTS, **(options or {}), **_FORCED}
        try:
            servers = {"bootstrap.servers": brokers.replace(";", ",")}
            self._consumer = kafka.Consumer(settings | servers)
            # A client takes one call at a time, so beside the polling another could wait for ever.
            listening = {"error_cb": self._complaints.append}
            self._metadata = kafka.Consumer(settings | servers | listening)
        except kafka.KafkaException as error:
            raise RecpodError(f"Kafka: {error.args[0].str()}") from None
        except (TypeError, ValueError) as error:
            raise RecpodError(f"An option for Kafka is wrong: {error}.") from None
        self._thread = threading.Thread(target=self._run, name="recpod feed", daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def counters(self) -> dict[str, int]:
        """Count the `messages` and `rows` applied, and with `skip_bad` the `skipped` and `gaps`."""
        return dict(self._counts)

    def catch_up(self, timeout: float = PATIENCE) -> None:
        """Wait until all that was published before this call is applied, or raise `error`."""
        deadline = time.monotonic() + timeout
        self._discover_at = 0.0
        self._check_running()
        ends = self._bounds(self._places())
        while any(self._next.get(place, -1) < high for place, (_, high) in ends.items()):
            self._check_running()
            if time.monotonic() > deadline:
                raise RecpodError(f"The feed did not catch up within {timeout:g} seconds.")
            time.sleep(0.01)

    def wait(self) -> None:
        """Wait until the feed stops. If an error stopped it, raise that error."""
        self._thread.join()
        if self.error:
            raise self.error

    def stop(self) -> None:
        """Stop the feed and close its connections."""
        self._stopping.set()
        if self._thread.ident:
            self._thread.join(PATIENCE)
        if not self._thread.is_alive():
            self._consumer.close()
            self._metadata.close()

    def connect(self) -> None:
        """Raise if no broker answers, or none lets this client in."""
        try:
            self._places()
        except RecpodError:
            self.stop()
            raise

    def start(self) -> Self:
        self._thread.start()
        return self

    def _check_running(self) -> None:
        if self.error or self._stopping.is_set():
            raise self.error or RecpodError("The feed was stopped.")

    def _run(self) -> None:
        last_error = ""
        while not self._stopping.is_set():
            try:
                if time.monotonic() >= self._discover_at:
                    self._assign()
                self._consume()
            except Exception as error:
                # Whatever was not stored is read again, from the stored offsets.
                self._identities, self._discover_at = {}, 0.0
                is_transient = isinstance(error, RecpodError) and not isinstance(
                    error, _BadStreamError
                )
                if str(error) != last_error:
                    log.error(
                        f"{error} The feed {'keeps trying' if is_transient else 'has stopped'}."
                    )
                last_error = str(error)
                if not is_transient:
                    self.error = error
                    return
                self._stopping.wait(1)

    def _places(self) -> list[Place]:
        topics = self._ask(self._metadata.list_topics).topics
        names = set(self._store.names())
        tags = (tag_of(name) for name in names.intersection(self._tables or names))
        return sorted(
            (tag, partition)
            for tag in tags
            if tag in topics
            for partition in topics[tag].partitions
        )

    def _bounds(self, places: list[Place]) -> dict[Place, tuple[int, int]]:
        """Each one's first offset, and the one after its last."""
        ends = []
        for end in (kafka.OFFSET_BEGINNING, kafka.OFFSET_END) if places else ():
            asked = [kafka.TopicPartition(*place, end) for place in places]
            answers = self._ask(self._metadata.offsets_for_times, asked)
            if failed := next((answer.error for answer in answers if answer.error), None):
                raise RecpodError(f"Kafka: {failed.str()}.")
            ends.append({(answer.topic, answer.partition): answer.offset for answer in answers})
        return {place: (ends[0][place], ends[1][place]) for place in places}

    def _ask(self, call: Callable[..., T | None], *arguments: object) -> T:
        failure = None
        try:
            if (answer := call(*arguments, timeout=BROKER_SECONDS)) is not None:
                self._take_complaints()  # they are of the past
                return answer
        except kafka.KafkaException as error:
            failure = error.args[0]
        raise RecpodError(f"Kafka at {self._brokers} {_describe(failure, self._take_complaints())}")

    def _take_complaints(self) -> list[Any]:
        """Why connections failed since the last call. The client tells only when it is polled."""
        self._metadata.poll(0)
        complaints = list(self._complaints)
        self._complaints.clear()
        return complaints

    def _assign(self) -> None:
        """Start again from the stored offsets whenever the tables or their partitions change."""
        self._discover_at = time.monotonic() + _DISCOVERY_SECONDS
        places = self._places()
        identities: dict[str, str] = {}
        stored: dict[str, int] = {}
        for topic in {topic for topic, _ in places}:
            with self._table(topic).chain.steady() as ledger:
                identities[topic] = ledger.identity
                stored |= ledger.positions
        if identities == self._identities and set(places) == set(self._next):
            return
        starts = {}
        for place, (low, high) in self._bounds(places).items():
            starts[place] = stored.get(_key(place), low)
            if not low <= starts[place] <= high:
                starts[place] = self._gap(place, starts[place], low, high)
        self._consumer.assign(
            [kafka.TopicPartition(*place, start) for place, start in starts.items()]
        )
        self._next, self._identities = starts, identities

    def _table(self, topic: str) -> Table:
        return self._store.table(str(name_of_tag(topic)))

    def _consume(self) -> None:
        by_topic: dict[str, list[Message]] = {}
        events = []
        for message in self._consumer.consume(_MESSAGES_AT_ONCE, _POLL_SECONDS):
            if message.error():
                events.append(message)
            else:
                by_topic.setdefault(message.topic(), []).append(message)
        for topic, messages in by_topic.items():
            self._apply(topic, messages)
        for event in events:
            place, error = (event.topic(), event.partition()), event.error()
            if error.code() == kafka.KafkaError._PARTITION_EOF:  # past a transaction's markers
                self._next[place] = max(self._next.get(place, 0), event.offset())
            elif error.code() == kafka.KafkaError._AUTO_OFFSET_RESET:
                self._identities, self._discover_at = {}, 0.0  # and `_assign` finds the gap
            else:
                failure = _BadStreamError if error.fatal() else RecpodError
                raise failure(f"Kafka: {error.str()}.")

    def _apply(self, topic: str, messages: list[Message]) -> None:
        parsed, problems = [], []
        with self._table(topic).chain.writing() as ledger:
            if ledger.identity != self._identities.get(topic):
                raise RecpodError(f"{ledger.spec.name} was imported anew.")
            positions: dict[str, int] = {}
            for message in messages:
                key, offset = _key((topic, message.partition())), message.offset()
                if offset < ledger.positions.get(key, 0):  # another process has applied it
                    continue
                try:
                    if message.key():
                        raise RecpodError("it has a Kafka key, which HPS's messages never have.")
                    parsed.append(parse(ledger.spec, message.value()))
                except RecpodError as error:
                    problems.append(f"The message at offset {offset} of {key} is bad: {error}")
                    if not self._skip_bad:
                        break
                positions[key] = offset + 1
            if positions:
                batch = merged(parsed, ledger.spec.row_bytes)
                updates.append(ledger, replace(batch, positions=positions))
        self._counts["messages"] += len(parsed)
        self._counts["rows"] += sum(len(update.keys) for update in parsed)
        for text in problems:
            self._report("skipped", text)
        for message in messages:
            self._next[topic, message.partition()] = message.offset() + 1

    def _gap(self, place: Place, wanted: int, low: int, high: int) -> int:
        """Returns the offset to go on from."""
        with self._table(place[0]).chain.writing() as ledger:
            stored = ledger.positions[_key(place)]
            if stored != wanted:  # another process went on
                return stored
            text = f"Updates are missing: {_key(place)} is wanted from offset {wanted}, and Kafka"
            self._report("gaps", f"{text} has {low} up to {high}.")
            nothing = merged([], ledger.spec.row_bytes)
            updates.append(ledger, replace(nothing, positions={_key(place): low}))
        return low

    def _report(self, count: str, text: str) -> None:
        if not self._skip_bad:
            raise _BadStreamError(
                f"{text} To go on without that, run `recpod store update STORE --kafka BROKERS "
                "--skip-bad`, and then follow again."
            )
        log.error(f"{text} Going on without that.")
        self._counts[count] += 1


class _BadStreamError(RecpodError):
    """Reading it again would end the same way."""


def _describe(failure: Any, complaints: list[Any]) -> str:
    """What became of a call. All are `KafkaError`s, and the call's own is often only a timeout."""
    errors = kafka.KafkaError
    # Without its timing, a complaint that comes again reads the same, and is logged only once.
    latest = {
        complaint.code(): complaint.str().partition(" (after ")[0].rstrip(".")
        for complaint in complaints
    }
    if errors._AUTHENTICATION in latest:
        return f"refused the login: {latest[errors._AUTHENTICATION]}."
    if errors._SSL in latest:
        return f"could not be reached by TLS: {latest[errors._SSL]}."
    if failure is not None and failure.code() > 0:  # the codes of the client's own are negative
        return f"refused the request: {failure.str().rstrip('.')}."
    latest.pop(errors._ALL_BROKERS_DOWN, None)
    reason = f": {list(latest.values())[-1]}" if latest else ""
    return f"did not answer in {BROKER_SECONDS:g} seconds{reason}."


def _key(place: Place) -> str:
    return f"{place[0]}/{place[1]}"

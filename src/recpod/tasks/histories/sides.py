"""Side features of a model of histories: the user's attributes, and the request's context.

Both are mapped to one vector, which meets the model only after it has read the history. So any
encoder can have them, and a caller sends no context for earlier events. Training often hides them,
so that the model also answers a caller who gives neither.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx

from recpod.bundle.format import Bundle, Contents
from recpod.data.dataset import Dataset
from recpod.data.events.log import EventLog
from recpod.data.events.windows import StepRandom
from recpod.io import spool
from recpod.keys.ids import keys_of
from recpod.keys.index import KeyIndex
from recpod.schema import NO_KEY, RESERVED_ROWS, AnyArray
from recpod.store.table import Table
from recpod.tasks.items import check_shares_ids, describe_users, other_attributes
from recpod.training.step import TrainedModel
from recpod.training.warm_start.source import SourceRun

SIDES = "sides"
"""The name of the `SideMap` in the model that trains, and of its file and its table in a bundle."""
_MOST_VALUES = 1023
"""Of all columns of context together. The rarest of any more count as unknown."""
_HIDDEN = 0.25
"""The share of targets that train without their context, and again without users' attributes."""
_CONTEXT_SCALE = 3
"""A value of context has many events to learn from, so it may move faster than an attribute."""
_SAMPLED_EVENTS = 1 << 22


class SideInputs(NamedTuple):
    """Both have the leading axes of the targets."""

    attributes: AnyArray  # the user's numbers, or zeros
    context: AnyArray  # a row of `SideMap.context` for each column, or 0


class SideMap(nnx.Module):
    """It starts at zero, and so as the model without it."""

    def __init__(self, attributes: int, has_context: bool, width: int, scale: float) -> None:
        self.scale = scale
        self.attributes = nnx.Param(jnp.zeros((attributes, width))) if attributes else None
        self.context = nnx.Param(jnp.zeros((1 + _MOST_VALUES, width))) if has_context else None

    def __call__(self, inputs: SideInputs) -> jax.Array:
        parts = []
        if self.attributes is not None:
            parts.append(inputs.attributes.astype(self.attributes.dtype) @ self.attributes[...])
        if self.context is not None:
            # In float32, because the gradient of each value adds up many targets.
            vectors = self.context[...].astype(jnp.float32)[inputs.context]
            total = _CONTEXT_SCALE * (vectors * (inputs.context > 0)[..., None]).sum(-2)
            parts.append(total.astype(self.context.dtype))
        return self.scale * sum(parts[1:], parts[0])


def side_vectors(model: Any, inputs: SideInputs | None) -> jax.Array | None:
    """In a loss, whose model has a `SideMap` if its batches have such inputs."""
    return None if inputs is None else getattr(model, SIDES)(inputs)


@dataclass(frozen=True)
class Sides:
    """The trained map, from keys as `EventLog.side_keys` has them."""

    values: KeyIndex
    context: np.ndarray
    """A vector for each of `values`, and then one of zeros."""
    profiles: Callable[[np.ndarray], np.ndarray] | None
    """The vectors of users' keys. One whom the user file lacked has zeros."""

    @staticmethod
    def of_bundle(bundle: Bundle, tables: Mapping[str, Table], name: str = SIDES) -> "Sides | None":
        if f"{name}.safetensors" not in bundle.manifest["files"]:
            return None
        arrays = safetensors.numpy.load_file(bundle.path / f"{name}.safetensors")
        profiles = tables[name].lookup if name in tables else None
        return Sides(KeyIndex(arrays["values"]), arrays["context"], profiles)

    def vectors(self, keys: np.ndarray | None, rows: int) -> np.ndarray:
        """float32 `[rows, width]`."""
        if keys is None:
            return np.zeros((rows, self.context.shape[1]), np.float32)
        vectors = self.context[_places(self.values, keys[:, 1:])].sum(1)
        return vectors + self.profiles(keys[:, 0].copy()) if self.profiles else vectors

    def knows(self, keys: np.ndarray) -> np.ndarray:
        """For each value of context among them, whether training met it."""
        return _places(self.values, keys[:, 1:]) >= 0


def _places(values: KeyIndex, keys: np.ndarray) -> np.ndarray:
    return values.find(keys.ravel()).reshape(keys.shape) if len(values) else np.full(keys.shape, -1)


class TrainingSides:
    """What training needs to learn a `SideMap`, and to export it under `name`."""

    def __init__(
        self,
        dataset: Dataset,
        events: np.ndarray,
        source: SourceRun | None,
        width: int,
        scale: float,
        name: str,
    ) -> None:
        log, file = dataset.content, dataset.users
        assert isinstance(log, EventLog)
        self._log, self._width, self._scale, self._name = log, width, scale, name
        self._file = file if file and file.kinds else None
        self._numbers, self._file_rows = np.zeros((1, 0), np.float16), np.zeros(0, np.int64)
        self.notes = []
        if file:
            user_keys = keys_of(log.user_ids)
            check_shares_ids(file, user_keys, log.user_ids[0].as_py())
            self.notes.append(describe_users(file, np.unique(user_keys[~log.is_guest])))
            if file.numbers is not None:
                self._numbers, self._file_rows = file.numbers, file.index.find(user_keys)
        before = source.warm_state if source else {}
        self._before = {name: array for name, array in before.items() if _is_ours(name)}
        self._values = KeyIndex(self._context_values(events))
        old_map = self._before.get(f"{SIDES}.attributes")
        if source and old_map is not None and len(old_map) != self._numbers.shape[1]:
            had, has = bool(len(old_map)), bool(self._numbers.shape[1])
            raise other_attributes(source.name, "user", had, has)

    @property
    def is_needed(self) -> bool:
        return self.has_profiles or len(self._values) > 0

    @property
    def has_profiles(self) -> bool:
        return self._file is not None

    def attach(self, create_model: Callable[[nnx.Rngs], Any]) -> Callable[[nnx.Rngs], Any]:
        def create(rngs: nnx.Rngs) -> Any:
            model = create_model(rngs)
            sizes = self._numbers.shape[1], bool(len(self._values)), self._width
            setattr(model, SIDES, SideMap(*sizes, self._scale))
            return model

        return create

    def inputs(self, events: np.ndarray, random: StepRandom) -> SideInputs:
        """For targets at these positions of the log, `[rows, length]`."""
        length, columns = events.shape[1], self._log.context
        file_rows = np.full(events.shape, -1)
        if self._file:
            is_shown = random.uniform(length) >= _HIDDEN
            file_rows = np.where(is_shown, self._file_rows[self._log.users_at(events)], -1)
        context = np.zeros((*events.shape, len(columns)), np.int32)
        has_context = random.uniform(length) >= _HIDDEN
        for number, column in enumerate(columns):
            is_shown = has_context & (random.uniform(length) >= _HIDDEN / 4)
            context[..., number] = (1 + _places(self._values, column[events])) * is_shown
        return SideInputs(self._numbers[file_rows], context)

    def by_place_in(self, events: np.ndarray) -> Callable[[np.ndarray, StepRandom], SideInputs]:
        """`inputs`, for batches that number only these events."""
        return lambda places, random: self.inputs(events[places], random)

    def served(self, trained: TrainedModel) -> Sides:
        weights, file = self._weights(trained), self._file
        context = np.zeros((len(self._values) + 1, self._width), np.float32)
        if len(self._values):
            context[:-1] = _CONTEXT_SCALE * self._scale * weights["context"][1 : len(context)]

        def profiles(keys: np.ndarray) -> np.ndarray:
            assert file
            return self._mapped(file.index.find(keys), weights)

        return Sides(self._values, context, profiles if file else None)

    def add_to(self, contents: Contents, trained: TrainedModel) -> Contents:
        """With a file for the context, and a table of the users' vectors."""
        name, weights = self._name, self._weights(trained)

        def read(wanted: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
            if name not in wanted:
                return contents.read(wanted)
            trained.read({})  # the other hosts expect a read
            return {name: self._mapped((wanted[name] - RESERVED_ROWS).clip(min=-1), weights)}

        arrays = {"values": np.asarray(self._values.keys), "context": self.served(trained).context}
        return replace(
            contents,
            dense={n: weight for n, weight in contents.dense.items() if not _is_ours(n)},
            keys={**contents.keys, **({name: self._file.index.keys} if self._file else {})},
            files={**contents.files, f"{name}.safetensors": arrays},
            read=read,
        )

    def warm_state(self, trained: TrainedModel) -> dict[str, np.ndarray]:
        arrays = self._weights(trained) | {"values": np.asarray(self._values.keys)}
        return {f"{SIDES}.{name}": array for name, array in arrays.items()}

    def initial_dense(self) -> dict[str, np.ndarray]:
        return {f"dense-{name}": weight for name, weight in self._before.items()}

    def _context_values(self, events: np.ndarray) -> np.ndarray:
        """An earlier run's keep their rows. The new ones follow, the most frequent first."""
        known = self._before.get(f"{SIDES}.values", np.zeros(0, np.int64))
        sampled = spool.thin(events, _SAMPLED_EVENTS)
        met = np.concatenate([known[:0], *(column[sampled] for column in self._log.context)])
        keys, counts = np.unique(met[~np.isin(met, [NO_KEY, *known])], return_counts=True)
        return np.append(known, keys[np.argsort(-counts, kind="stable")])[:_MOST_VALUES]

    def _mapped(self, file_rows: np.ndarray, weights: Mapping[str, np.ndarray]) -> np.ndarray:
        # Unlike BLAS, `einsum` rounds a row alike in any batch.
        numbers = self._numbers[file_rows].astype(np.float32)
        return self._scale * np.einsum("ni,ij->nj", numbers, weights["attributes"])

    def _weights(self, trained: TrainedModel) -> dict[str, np.ndarray]:
        learned = getattr(trained.model, SIDES)
        parts = {"attributes": learned.attributes, "context": learned.context}
        return {
            n: np.asarray(part[...], np.float32) for n, part in parts.items() if part is not None
        }


def _is_ours(name: str) -> bool:
    return name.startswith(f"{SIDES}.")

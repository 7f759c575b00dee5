"""HPS's Keras layers: `import recpod.layers.tensorflow as hps`.

Import this module before loading a saved model that holds one. The graph calls back into Python,
under a name that is the same in every process, and holds all else that it needs as a constant.
"""

import functools
import json
import os
from dataclasses import astuple
from typing import Any

import numpy as np

from recpod.errors import import_extra
from recpod.layers.runtime import (
    Init,
    Reference,
    Shutdown,
    check_float32,
    checked_combiner,
    pool_rows,
)

__all__ = ["Init", "LookupLayer", "Shutdown", "SparseLookupLayer"]

tf = import_extra("tensorflow", "tensorflow")
_LOOKUP, _POOL = "recpod_lookup_1", "recpod_pool_1"
"""Saved models hold these names, so what each takes never changes."""


@functools.lru_cache(1024)
def _reference(text: bytes) -> Reference:
    return Reference(*json.loads(text))


def _limit(max_norm: np.ndarray) -> float | None:
    return None if max_norm == np.inf else float(max_norm)


def _lookup(reference: Any, keys: np.ndarray, max_norm: np.ndarray) -> np.ndarray:
    table = _reference(np.asarray(reference).item()).table()
    return table.lookup(keys, max_norm=_limit(max_norm))


def _pool(
    reference: Any, keys: np.ndarray, rows: np.ndarray, count: np.ndarray, *pooling: Any
) -> Any:
    weights, combiner, max_norm = pooling
    table = _reference(np.asarray(reference).item()).table()
    combiner = np.asarray(combiner).item()
    key_weights = weights if len(weights) else None
    return pool_rows(
        table, keys, rows, int(count), key_weights, combiner.decode(), _limit(max_norm)
    )


def _register() -> None:
    """TensorFlow has no public way to choose a Python function's name in a graph."""
    from tensorflow.python.ops import script_ops

    script_ops._py_funcs._funcs.update({_LOOKUP: _lookup, _POOL: _pool})


_register()


class _Layer(tf.keras.layers.Layer):  # type: ignore[name-defined]
    def __init__(
        self,
        model_name: str,
        table_id: int | str,
        emb_vec_size: int,
        emb_vec_dtype: Any = "float32",
        ps_config_file: str | os.PathLike[str] = "",
        global_batch_size: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        check_float32(emb_vec_dtype)
        reference = Reference.of(ps_config_file, model_name, table_id, emb_vec_size)
        self.ps_config_file, self.model_name, self.table_id, self.emb_vec_size = astuple(reference)
        self.global_batch_size = global_batch_size
        self.supports_jit = False  # XLA cannot call Python

    def get_config(self) -> dict[str, Any]:
        names = "model_name", "table_id", "emb_vec_size", "ps_config_file", "global_batch_size"
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}

    def _call_host(self, token: str, keys: Any, *bag_inputs: Any, max_norm: Any) -> Any:
        if not keys.dtype.is_integer and keys.dtype != tf.string:
            raise TypeError(
                f"ids must be integers or text, not {keys.dtype.name}. Give the model's Input a "
                "dtype of int64."
            )
        names = [self.ps_config_file, self.model_name, self.table_id, self.emb_vec_size]
        limit = tf.cast(np.inf if max_norm is None else max_norm, tf.float32)
        inputs = [tf.constant(json.dumps(names)), keys, *bag_inputs, limit]
        (vectors,) = tf.raw_ops.PyFunc(input=inputs, token=token, Tout=[tf.float32])
        return tf.stop_gradient(vectors)


@tf.keras.utils.register_keras_serializable("recpod")
class LookupLayer(_Layer):
    """`layer(ids, max_norm=None)` gives float32 vectors of shape `ids.shape + [emb_vec_size]`."""

    def call(self, ids: Any, max_norm: Any = None) -> Any:
        ids = tf.convert_to_tensor(ids)
        vectors = self._call_host(_LOOKUP, ids, max_norm=max_norm)
        return tf.ensure_shape(vectors, ids.shape.concatenate([self.emb_vec_size]))

    def compute_output_shape(self, ids_shape: Any) -> tuple[Any, ...]:
        return (*ids_shape, self.emb_vec_size)


@tf.keras.utils.register_keras_serializable("recpod")
class SparseLookupLayer(_Layer):
    """Pools each row of a rank-2 `SparseTensor`. An empty row, even the last, gives zeros."""

    def call(
        self,
        sp_ids: Any,
        sp_weights: Any = None,
        name: str | None = None,
        combiner: str | None = None,
        max_norm: Any = None,
    ) -> Any:
        combiner = checked_combiner(combiner)
        if not isinstance(sp_ids, tf.SparseTensor):
            raise TypeError("sp_ids must be a SparseTensor")
        if not isinstance(sp_weights, tf.SparseTensor | None):
            raise TypeError("sp_weights must be a SparseTensor or None")
        sp_ids.shape.assert_has_rank(2)
        weights = tf.zeros([0])
        if sp_weights is not None:
            message = "sp_weights must have its entries where sp_ids has"
            same = tf.debugging.assert_equal(sp_ids.indices, sp_weights.indices, message=message)
            with tf.control_dependencies([] if same is None else [same]):
                weights = tf.identity(tf.cast(sp_weights.values, tf.float32))
        bags = sp_ids.indices[:, 0], sp_ids.dense_shape[0], weights, tf.constant(combiner)
        vectors = self._call_host(_POOL, sp_ids.values, *bags, max_norm=max_norm)
        return tf.ensure_shape(vectors, [sp_ids.shape[0], self.emb_vec_size])

    def compute_output_spec(self, sp_ids: Any, *_: Any, **__: Any) -> Any:
        return tf.keras.KerasTensor((sp_ids.shape[0], self.emb_vec_size), "float32")

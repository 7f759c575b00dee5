import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings

from recpod import RecpodError
from recpod.data.events.packing import make_layout
from recpod.ops.attention import blockwise_attention, plain_attention, time_buckets
from recpod.ops.attention_check import (
    largest_error,
    made_up,
    target_error,
    verify_kernel,
    with_gradients,
)
from recpod.ops.block import BlockWeights, hstu_block
from recpod.ops.dropout import Dropout
from recpod.ops.pallas import gpu as attention_gpu
from recpod.ops.pallas import tpu as attention_tpu
from recpod.ops.target import Target, targeting
from samples import attention_cases

INTERPRETED = {
    "tpu": functools.partial(attention_tpu.attention, interpret=True, block=128),
    "gpu": functools.partial(attention_gpu.attention, interpret=True, block=32),
}
CPU = Target("cpu", "kernel")
METHODS = {"blockwise": blockwise_attention, **INTERPRETED}
TOLERANCE = {"float32": 2e-5, "bfloat16": 2e-2}


def assert_plain(method, shape, precision, timed, cuts):
    inputs = made_up(shape, jnp.dtype(precision), timed, cuts)
    assert largest_error(METHODS[method], *inputs) < TOLERANCE[precision]


def lowered(method, device, shape, precision):
    both = jax.jit(functools.partial(with_gradients, method))
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        traced = both.trace(*made_up(shape, jnp.dtype(precision)))
        return traced.lower(lowering_platforms=(device.platform,)).as_text()


@settings(max_examples=6)
@given(attention_cases(70))
@example(((2, 200, 1, 50), "float32", True, 0.01))
@example(((3, 64, 2, 32), "float32", True, 1.0))
def test_the_cpu_kernel_of_the_whole_block_equals_the_reference(case):
    shape, precision, timed, cuts = case
    inputs = made_up(shape, jnp.dtype(precision), timed, cuts)
    assert target_error(CPU, *inputs) < max(TOLERANCE[precision], 2e-4)


@pytest.mark.parametrize("method", ["blockwise", *INTERPRETED])
def test_packed_rows_of_several_blocks_equal_the_reference(method):
    assert_plain(method, (2, 300, 2, 20), "float32", True, 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["blockwise", *INTERPRETED])
@settings(max_examples=3)
@given(case=attention_cases(400))
@example(case=((1, 257, 2, 16), "bfloat16", False, 0.0))
def test_any_shape_equals_the_reference(method, case):
    assert_plain(method, *case)


@pytest.mark.parametrize("method", INTERPRETED)
def test_a_masked_block_is_never_read(method):
    """A masked weight is 0, and 0 times NaN would show."""
    (q, k, v, by_position, _), layout = made_up((1, 384, 1, 8), np.float32)
    layout = layout._replace(positions=np.arange(384, dtype=np.int32)[None] % 128)
    for part in (q, k, v):
        part[:, :128] = part[:, 256:] = np.nan
    both = jax.jit(functools.partial(with_gradients, METHODS[method]))
    for array in both((q, k, v, by_position, None), layout)[:4]:
        assert np.isfinite(array[0]).all((1, 2)).tolist() == [n // 128 == 1 for n in range(384)]


def test_blockwise_memory_is_linear_in_the_length():
    def temporary(method, length):
        both = jax.jit(functools.partial(with_gradients, method))
        compiled = both.lower(*made_up((1, length, 1, 8), np.float32)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    long = temporary(blockwise_attention, 8192)
    assert long < 4.5 * temporary(blockwise_attention, 2048)
    assert long < temporary(plain_attention, 8192) / 10


@pytest.mark.filterwarnings("ignore:.*Triton.*:DeprecationWarning")
@pytest.mark.parametrize(
    ("shape", "precision"), [((2, 200, 1, 50), "float32"), ((1, 8192, 4, 128), "bfloat16")]
)
def test_the_gpu_kernels_lower_for_an_h100(shape, precision):
    card = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", None, "cuda")
    text = lowered(attention_gpu.attention, card, shape, precision)
    assert text.count("xla.gpu.triton") == 4
    assert f"{shape[1]}x{shape[1]}x" not in text


@pytest.mark.parametrize(
    ("shape", "precision"), [((2, 200, 1, 50), "float32"), ((1, 8192, 4, 128), "bfloat16")]
)
def test_the_tpu_kernels_lower_for_a_v6e(shape, precision):
    """Lowering refuses block shapes that the interpreter takes, and needs no libtpu."""
    chip = jax.sharding.AbstractDevice("TPU v6 lite", 1, "tpu")
    text = lowered(attention_tpu.attention, chip, shape, precision)
    assert "tpu_custom_call" in text
    assert f"{shape[1]}x{shape[1]}x" not in text


def test_a_kernel_that_is_wrong_or_does_not_run_is_an_error(monkeypatch):
    with pytest.raises(RecpodError, match="does not run here.*hardware.attention=blockwise"):
        verify_kernel(Target("tpu", "kernel"), 1, 8, "float32")
    monkeypatch.setattr(attention_gpu, "attention", lambda *x, **_: 1.01 * plain_attention(*x))
    with pytest.raises(RecpodError, match="is off by 0.01 here"):
        verify_kernel(Target("gpu", "kernel"), 1, 8, "float32")


def test_time_buckets_are_the_published_ones_even_for_large_times():
    gaps = np.array([[0, 1, 2, 60, 3600, 86400, 365 * 86400]])
    now = np.full_like(gaps, 2**40 + 65535)
    layout = make_layout(gaps * 0, now - gaps, now, np.array([[True] * 6 + [False]]))
    buckets = time_buckets(jax.device_put(layout))[0]
    assert buckets[0].tolist() == [0, 0, 2, 13, 27, 37, 57]
    assert buckets[-1].tolist() == [129] * 7


def test_the_cpu_kernel_passes_a_nan_on():
    (x, *_, by_position, _), layout = made_up((1, 4, 1, 4), np.float32)
    weights = BlockWeights(
        np.ones((4, 4, 4)), np.ones((4, 4)), np.ones(4), by_position * np.nan, None
    )
    with targeting(CPU):
        assert np.isnan(hstu_block(x[:, :, 0], weights, 1, layout, Dropout(0, None), "")).all()

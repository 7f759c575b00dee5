import functools
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from recpod.ops import dense
from recpod.ops.cpu import calling
from recpod.ops.cpu.vectors import REGISTER
from recpod.ops.dropout import Dropout
from recpod.ops.interaction import interaction, plain_interaction
from recpod.ops.norms import l2_normalize, layer_norm
from recpod.ops.scan import causal_convolution, selective_scan
from recpod.ops.scores import SoftmaxInputs, total_softmax_loss
from recpod.ops.sums import NO_ROW, sum_by_row
from recpod.ops.target import PORTABLE, Target, targeting
from recpod.schema import REPEAT_SIGNALS, Repeats


def assert_same_with_gradients(fast, plain, inputs):
    @jax.jit
    def both(inputs):
        results = []
        for function in (fast, plain):
            out, back = jax.vjp(function, *inputs)
            results.append(
                jax.tree.leaves((out, back(jnp.cos(jnp.arange(out.size)).reshape(out.shape))))
            )
        return results

    for actual, expected in zip(*both(inputs), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5 * max(np.abs(expected).max(), 1))


@settings(max_examples=10)
@given(st.integers(1, 5), st.integers(1, 41), st.integers(1, 40))
@example(3, 27, 16)
def test_the_interaction_kernel_equals_the_reference(batch, count, width):
    vectors = np.random.default_rng(count).normal(size=(batch, count, width)).astype(np.float32)
    for device in ("cpu", "gpu"):
        with targeting(Target(device, "kernel")):
            assert_same_with_gradients(interaction, plain_interaction, (vectors,))


def assert_as_without_kernels(function, inputs):
    def plain(*arrays):
        with targeting(PORTABLE):
            return function(*arrays)

    assert_same_with_gradients(function, plain, inputs)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@settings(max_examples=8)
@given(st.integers(1, 300), st.integers(1, 70), st.integers(1, 70))
@example(193, 367, 64)
def test_the_dense_kernel_equals_the_reference(rows, inputs, outputs):
    arrays = normal(rows, 1, inputs), normal(inputs, outputs), normal(outputs)
    with mock.patch.object(dense, "_LEAST_PRODUCTS", 0):
        assert_as_without_kernels(functools.partial(dense.dense_relu, name="layer"), arrays)


@pytest.mark.parametrize("norm", [layer_norm, functools.partial(l2_normalize, divisor=0.1)])
@pytest.mark.parametrize("shape", [(3, 5, 3), (70, 50), (4099, 65)])
def test_the_norm_kernels_equal_the_reference(norm, shape):
    assert_as_without_kernels(norm, (normal(*shape),))


@settings(max_examples=4)
@given(
    st.tuples(*(st.integers(1, most) for most in (3, 70, 300, 40))),
    *(st.booleans() for _ in range(3)),
)
@example((2, 40, 1100, 33), True, False, True)
@example((2, 40, 1, 8), False, True, False)
def test_the_softmax_kernel_equals_the_reference(shape, shared, excludes, recency):
    (rows, length, count, width), random = shape, np.random.default_rng(shape)
    sets, slots = 1 if shared else rows, (rows, length)
    codes = random.integers(1, 99, (3, *slots, count)) * (random.random((*slots, count)) < 0.2)
    had, age, gap = codes.astype(np.uint8)
    constants = (
        (random.random(slots) < 0.8).astype(np.float32),
        *(random.integers(0, count, size) for size in (slots, (sets, count))),
        Repeats(had, age, gap) if recency else Repeats(had, None, None),
    )
    by_signal = normal(*slots, REPEAT_SIGNALS) / 4 if recency else None
    floats = normal(*slots, width), normal(*slots), by_signal, normal(sets, count, width)
    assert_as_without_kernels(
        lambda *arrays: total_softmax_loss(SoftmaxInputs(*arrays, *constants), excludes),
        (*floats, normal(sets, count)),
    )


@settings(max_examples=4)
@given(*(st.integers(1, most) for most in (3, 40, 70, 9)))
def test_the_scan_kernel_equals_the_reference(rows, length, channels, state):
    positions = np.broadcast_to(np.arange(length) % 11, (rows, length))
    x, steps = normal(2, rows, length, channels)
    floats = x, abs(steps), abs(normal(state, channels)), *normal(2, rows, length, state)
    assert_as_without_kernels(lambda *arrays: selective_scan(*arrays, positions), floats)


def test_mambas_operations_are_their_recurrences_in_each_window():
    positions = np.array([[*range(6), *range(3)]])
    (x, steps), rates, (write, read) = normal(2, 1, 9, 4), abs(normal(2, 4)), normal(2, 1, 9, 2)
    taps, steps, h = normal(3, 4), abs(steps), 0
    scanned = selective_scan(x, steps, rates, write, read, positions)[0]
    convolved = causal_convolution(x, taps, positions)[0]
    for event, position in enumerate(positions[0]):
        retained = np.exp(-steps[0, event] * rates) * h if position else 0
        h = retained + np.outer(write[0, event], steps[0, event] * x[0, event])
        np.testing.assert_allclose(scanned[event], read[0, event] @ h, atol=1e-5)
        window = sum(taps[back] * x[0, event - back] for back in range(min(position + 1, 3)))
        np.testing.assert_allclose(convolved[event], window, atol=1e-5)


@pytest.mark.slow
def test_the_kernels_hold_on_a_processor_with_narrow_vectors(tmp_path):
    narrow = {
        "NUMBA_CPU_NAME": "nehalem",
        "NUMBA_CPU_FEATURES": "",
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    chosen = "-k", "_kernel and _equal", Path(__file__).parent
    command = [sys.executable, "-m", "pytest", "-q", *chosen]
    process = subprocess.run(command, env=os.environ | narrow, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


# Without AVX-512, the other tests have run the narrow kernels already.
test_the_kernels_hold_on_a_processor_with_narrow_vectors.__test__ = REGISTER == 16


def test_dropout_is_unbiased_and_keyed_by_row():
    x, seeds = jnp.ones((4, 100, 100)), jnp.arange(4, dtype=jnp.uint32)
    dropped = Dropout(0.25, seeds)(x)
    assert float((dropped == 0).mean()) == pytest.approx(0.25, abs=0.01)
    assert float(dropped.mean()) == pytest.approx(1, abs=0.015)
    assert (dropped[2:] == Dropout(0.25, seeds[2:])(x[2:])).all()
    masks = np.vstack([dropped.reshape(4, -1), Dropout(0.25, seeds).at(1)(x).reshape(4, -1)])
    assert np.abs(np.corrcoef(masks) - np.eye(8)).max() < 0.04


@pytest.mark.parametrize("device", ["cpu", "tpu"])
def test_vectors_are_summed_by_row(device):
    add = jax.jit(lambda rows, vectors: sum_by_row(rows, vectors, 16))
    vectors = 2.0 ** np.arange(12, dtype=np.float32)[:, None]

    @given(st.lists(st.integers(0, 9) | st.just(NO_ROW), min_size=12, max_size=12))
    def check(rows):
        with targeting(Target(device, "plain")):
            unique, sums = jax.device_get(add(rows := np.array(rows, np.int32), vectors))
        wanted = {row: vectors[rows == row].sum() for row in set(rows) - {NO_ROW}}
        assert dict(zip(unique[: len(wanted)], sums[:, 0], strict=False)) == wanted
        assert (unique[len(wanted) :] == NO_ROW).all()

    check()


def failing_kernel(thread, threads, numbers, out):
    raise ArithmeticError(f"thread {thread} of {threads}")


def test_an_error_in_a_kernel_is_raised_by_its_program(monkeypatch):
    monkeypatch.setattr(calling, "failing_kernel", failing_kernel, raising=False)
    monkeypatch.setattr(failing_kernel, "__module__", calling.__name__)
    program = jax.jit(lambda x: calling.call(failing_kernel, [(2,)], x, threads=1))
    with pytest.raises(Exception, match="ArithmeticError: thread 0 of 1"):
        jax.block_until_ready(program(np.ones(2, np.float32)))

"""All gradients of a dense layer with its bias and ReLU, as one CPU kernel that works in cache.

XLA makes a pass over memory for each, and is slow at the product that gives the weights'. Its
forward pass is as fast as a kernel's. A *panel* is `LANES` columns of a matrix, `[rows, LANES]`.
"""

from recpod.ops.cpu.simd import (
    Array,
    add,
    add_product,
    copy,
    get,
    kernel,
    product,
    put,
    round_up,
    scratch,
    subroutine,
    thread_share,
    transpose,
)
from recpod.ops.cpu.vectors import LANES, load, store, where

ROWS = 96
"""A thread takes so many rows at a time, through every panel."""


def _panels(columns: int, rows: int) -> Array:
    return scratch(round_up(columns) // LANES, rows, LANES)


def backward(thread: int, threads: int, *arrays: Array) -> None:
    """Each thread gives back its own sums of the weights' and the bias's gradients."""
    x, weights, y, d_y, d_x, d_weights, d_bias = arrays
    rows, (inputs, outputs) = thread_share(len(x), thread, threads), weights.shape
    _backward(
        x[rows],
        weights,
        y[rows],
        d_y[rows],
        d_x[rows],
        d_weights[thread],
        d_bias[thread],
        _panels(inputs, outputs),
        _panels(outputs, inputs + 1),
        scratch(inputs, ROWS),
        scratch(ROWS, round_up(outputs) + LANES),
        scratch(ROWS, LANES),
    )


@kernel
def _backward(
    x: Array,
    weights: Array,
    y: Array,
    d_y: Array,
    d_x: Array,
    d_weights: Array,
    d_bias: Array,
    transposed: Array,
    sums: Array,
    x_block: Array,
    d_linear: Array,
    tile: Array,
) -> None:
    """`sums` are the panels of the weights' gradient, each with the bias's as its last row."""
    inputs, outputs = weights.shape
    for column in range(0, inputs, LANES):
        transpose(transposed[column // LANES], weights[column : column + LANES])
    for first in range(0, len(x), ROWS):
        rows = slice(first, first + ROWS)
        count = len(x[rows])
        _before_relu(d_linear, y[rows], d_y[rows])
        for column in range(0, inputs, LANES):
            product(tile, d_linear[:count, :outputs], transposed[column // LANES])
            for row in range(count):
                store(d_x[first + row], column, inputs - column, get(tile, row))
        transpose(x_block, x[rows])
        for column in range(0, outputs, LANES):
            panel = sums[column // LANES]
            for row in range(count):
                put(tile, row, load(d_linear[row], column, LANES))
                add(panel, inputs, get(tile, row))
            add_product(panel, x_block[:, :count], tile)
    for column in range(0, outputs, LANES):
        panel, count = sums[column // LANES], min(outputs - column, LANES)
        for row in range(inputs):
            copy(d_weights[row], column, panel[row], 0, count)
        copy(d_bias, column, panel[inputs], 0, count)


@subroutine
def _before_relu(d_linear: Array, y: Array, d_y: Array) -> None:
    outputs = y.shape[1]
    for row in range(len(y)):
        for column in range(0, outputs, LANES):
            is_active = load(y[row], column, outputs - column) > 0
            gradient = where(is_active, load(d_y[row], column, outputs - column), 0)
            store(d_linear[row], column, LANES, gradient)

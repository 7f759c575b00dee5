"""The norms as CPU kernels. XLA makes several slow passes over memory for each."""

import numpy as np

from recpod.ops.cpu.simd import Array, kernel
from recpod.ops.cpu.vectors import LANES, lane_numbers, load, spread, store, total, where


@kernel
def forward(
    centres: bool,
    epsilon: float,
    length: float,
    thread: int,
    threads: int,
    x: Array,
    y: Array,
    factors: Array,
) -> None:
    rows, width = x.shape
    for row in range(thread * rows // threads, (thread + 1) * rows // threads):
        sums = squares = spread(0)
        for column in range(0, width if centres else 0, LANES):
            sums += load(x[row], column, width - column)
        mean = total(sums) / np.float32(width)
        for column in range(0, width, LANES):
            centred = where(
                lane_numbers() < width - column, load(x[row], column, width - column) - mean, 0
            )
            squares += centred * centred
        factor = np.float32(length) / np.sqrt(total(squares) + np.float32(epsilon))
        for column in range(0, width, LANES):
            store(
                y[row],
                column,
                width - column,
                (load(x[row], column, width - column) - mean) * factor,
            )
        factors[row] = factor


@kernel
def backward(
    centres: bool,
    epsilon: float,
    length: float,
    thread: int,
    threads: int,
    y: Array,
    factors: Array,
    d_y: Array,
    d_x: Array,
) -> None:
    rows, width = y.shape
    for row in range(thread * rows // threads, (thread + 1) * rows // threads):
        sums = dots = spread(0)
        for column in range(0, width, LANES):
            sums += load(d_y[row], column, width - column)
            dots += load(d_y[row], column, width - column) * load(y[row], column, width - column)
        mean = total(sums) * (1 / width if centres else 0.0)
        along = total(dots) * (1 / length**2)
        for column in range(0, width, LANES):
            gradient = (
                load(d_y[row], column, width - column)
                - mean
                - along * load(y[row], column, width - column)
            )
            store(d_x[row], column, width - column, gradient * factors[row])

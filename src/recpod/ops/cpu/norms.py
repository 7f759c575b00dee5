"""The norms as CPU kernels. XLA makes several slow passes over memory for each."""

import numpy as np

from recpod.ops.cpu.simd import Array, kernel
from recpod.ops.cpu.vectors import LANES, lane_numbers, load, spread, store, total, where


@kernel
def forward(
    centres: bool,
    epsilon: float,
    length: float,
    share: int,
    shares: int,
    x: Array,
    y: Array,
    factors: Array,
) -> None:
    rows, width = x.shape
    for row in range(share * rows // shares, (share + 1) * rows // shares):
        sums = squares = spread(0)
        for at in range(0, width * centres, LANES):
            sums += load(x[row], at, width - at)
        mean = total(sums) / np.float32(width)
        for at in range(0, width, LANES):
            own = where(lane_numbers() < width - at, load(x[row], at, width - at) - mean, 0)
            squares += own * own
        factor = np.float32(length) / np.sqrt(total(squares) + np.float32(epsilon))
        for at in range(0, width, LANES):
            store(y[row], at, width - at, (load(x[row], at, width - at) - mean) * factor)
        factors[row] = factor


@kernel
def backward(
    centres: bool,
    epsilon: float,
    length: float,
    share: int,
    shares: int,
    y: Array,
    factors: Array,
    d_y: Array,
    d_x: Array,
) -> None:
    rows, width = y.shape
    for row in range(share * rows // shares, (share + 1) * rows // shares):
        sums = dots = spread(0)
        for at in range(0, width, LANES):
            sums += load(d_y[row], at, width - at)
            dots += load(d_y[row], at, width - at) * load(y[row], at, width - at)
        mean, along = total(sums) * (centres / width), total(dots) * (1 / length**2)
        for at in range(0, width, LANES):
            own = load(d_y[row], at, width - at) - mean - along * load(y[row], at, width - at)
            store(d_x[row], at, width - at, own * factors[row])

"""The dot interaction as CPU kernels. XLA pays a fixed cost for each row's tiny product."""

from recpod.ops.cpu.simd import (
    Array,
    add_product,
    clear,
    copy,
    kernel,
    product,
    round_up,
    scratch,
    thread_share,
    transpose,
)
from recpod.ops.cpu.vectors import LANES


def forward(thread: int, threads: int, vectors: Array, out: Array) -> None:
    batch, count, width = vectors.shape
    rows = thread_share(batch, thread, threads)
    right, dots = scratch(width, round_up(count)), scratch(count, round_up(count))
    _forward(vectors[rows], out[rows], right, dots)


def backward(thread: int, threads: int, vectors: Array, d_out: Array, d_vectors: Array) -> None:
    batch, count, width = vectors.shape
    rows = thread_share(batch, thread, threads)
    right, result = scratch(2, count, round_up(width))
    _backward(vectors[rows], d_out[rows], d_vectors[rows], scratch(count, count), right, result)


@kernel
def _forward(vectors: Array, out: Array, right: Array, dots: Array) -> None:
    batch, count, width = vectors.shape
    for row in range(batch):
        transpose(right, vectors[row])
        for first in range(0, count, LANES):  # the pairs lie below the diagonal
            columns = slice(first, first + LANES)
            product(dots[first:, columns], vectors[row, first:], right[:, columns])
        copy(out[row], 0, vectors[row], 0, width)
        offset = width
        for i in range(1, count):
            copy(out[row], offset, dots[i], 0, i)
            offset += i


@kernel
def _backward(
    vectors: Array, d_out: Array, d_vectors: Array, d_dots: Array, right: Array, result: Array
) -> None:
    batch, count, width = vectors.shape
    for row in range(batch):
        offset = width
        for i in range(count):
            copy(d_dots[i], 0, d_out[row], offset, i)
            copy(right[i], 0, vectors[row, i], 0, width)
            offset += i
        clear(result)
        copy(result, 0, d_out[row], 0, width)
        add_product(result, d_dots, right)
        add_product(result, d_dots.T, right)
        for i in range(count):
            copy(d_vectors[row, i], 0, result[i], 0, width)

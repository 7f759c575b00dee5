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
    transpose,
)


def forward(share: int, shares: int, vectors: Array, out: Array) -> None:
    batch, count, width = vectors.shape
    own = slice(share * batch // shares, (share + 1) * batch // shares)
    _forward(
        vectors[own], out[own], scratch(width, round_up(count)), scratch(count, round_up(count))
    )


def backward(share: int, shares: int, vectors: Array, d_out: Array, d_vectors: Array) -> None:
    batch, count, width = vectors.shape
    own = slice(share * batch // shares, (share + 1) * batch // shares)
    work = scratch(count, count), *scratch(2, count, round_up(width))
    _backward(vectors[own], d_out[own], d_vectors[own], *work)


@kernel
def _forward(vectors: Array, out: Array, right: Array, dots: Array) -> None:
    batch, count, width = vectors.shape
    for row in range(batch):
        transpose(right, vectors[row])
        product(dots, vectors[row], right)
        copy(out[row], 0, vectors[row], 0, width)
        at = width
        for i in range(1, count):
            copy(out[row], at, dots[i], 0, i)
            at += i


@kernel
def _backward(
    vectors: Array, d_out: Array, d_vectors: Array, d_dots: Array, right: Array, result: Array
) -> None:
    batch, count, width = vectors.shape
    for row in range(batch):
        at = width
        for i in range(count):
            copy(d_dots[i], 0, d_out[row], at, i)
            copy(right[i], 0, vectors[row, i], 0, width)
            at += i
        clear(result)
        copy(result, 0, d_out[row], 0, width)
        add_product(result, d_dots, right)
        add_product(result, d_dots.T, right)
        for i in range(count):
            copy(d_vectors[row, i], 0, result[i], 0, width)

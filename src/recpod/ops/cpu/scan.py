"""The selective scan as CPU kernels. Channels lie along the lanes, and states stay in cache."""

from recpod.ops.cpu.simd import Array, add, clear, exp, get, kernel, part, put, scratch
from recpod.ops.cpu.vectors import LANES, load, spread, store, total, where


def forward(share: int, shares: int, *arrays: Array) -> None:
    (rows, length, _), state = arrays[0].shape, len(arrays[2])
    first, end = share * rows // shares, (share + 1) * rows // shares
    _forward(first, end, arrays[:6], arrays[6], scratch(2, length + 1, state, LANES))


def backward(share: int, shares: int, *arrays: Array) -> None:
    (rows, length, _), state = arrays[0].shape, len(arrays[2])
    first, end = share * rows // shares, (share + 1) * rows // shares
    _backward(first, end, arrays[:6], *arrays[6:], scratch(5, length + 1, state, LANES))


@part
def _scan(inputs: tuple[Array, ...], row: int, at: int, work: Array) -> None:
    """For the channels from `at`: `work[0, t + 1]` is the state after the event `t`, and
    `work[1, t]` the share of the one before it that was kept."""
    x, steps, rates, write, _, positions = inputs
    left = x.shape[2] - at
    for t in range(x.shape[1]):
        step, before, after = load(steps[row, t], at, left), work[0, t], work[0, t + 1]
        taken, limit = step * load(x[row, t], at, left), 40 if positions[row, t] else -1
        for n in range(len(rates)):
            decay = step * load(rates[n], at, left)
            kept = where(decay > limit, 0, exp(0 - decay))
            put(work[1, t], n, kept)
            put(after, n, kept * get(before, n) + taken * write[row, t, n])


@kernel
def _forward(first: int, end: int, inputs: tuple[Array, ...], y: Array, work: Array) -> None:
    read, (_, length, channels) = inputs[4], y.shape
    for row in range(first, end):
        for at in range(0, channels, LANES):
            _scan(inputs, row, at, work)
            for t in range(length):
                result = spread(0)
                for n in range(read.shape[2]):
                    result += get(work[0, t + 1], n) * read[row, t, n]
                store(y[row, t], at, channels - at, result)


@kernel
def _backward(
    first: int,
    end: int,
    inputs: tuple[Array, ...],
    d_y: Array,
    d_x: Array,
    d_steps: Array,
    d_rates: Array,
    d_write: Array,
    d_read: Array,
    work: Array,
) -> None:
    x, steps, rates, write, read, _ = inputs
    (_, length, channels), d_state, d_rate = x.shape, work[4, 0], work[4, 1]
    for row in range(first, end):
        clear(work[2:4])  # the gradients of `write` and `read`, by lane
        for at in range(0, channels, LANES):
            left = channels - at
            _scan(inputs, row, at, work)
            clear(work[4, :2])
            for t in range(length - 1, -1, -1):
                step, own = load(steps[row, t], at, left), load(x[row, t], at, left)
                d_result = load(d_y[row, t], at, left)
                d_taken = d_step = spread(0)
                for n in range(len(rates)):
                    gradient = get(d_state, n) + d_result * read[row, t, n]
                    d_before = gradient * get(work[1, t], n)
                    d_decay = 0 - d_before * get(work[0, t], n)
                    put(d_state, n, d_before)
                    add(d_rate, n, d_decay * step)
                    add(work[2, t], n, gradient * step * own)
                    add(work[3, t], n, d_result * get(work[0, t + 1], n))
                    d_taken += gradient * write[row, t, n]
                    d_step += d_decay * load(rates[n], at, left)
                store(d_x[row, t], at, left, d_taken * step)
                store(d_steps[row, t], at, left, d_step + d_taken * own)
            for n in range(len(rates)):
                store(d_rates[row, n], at, left, get(d_rate, n))
        for t in range(length):
            for n in range(len(rates)):
                d_write[row, t, n] = total(get(work[2, t], n))
                d_read[row, t, n] = total(get(work[3, t], n))

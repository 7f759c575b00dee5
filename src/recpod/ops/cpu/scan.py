"""The selective scan as CPU kernels. Channels lie along the lanes, and states stay in cache."""

from recpod.ops.cpu.simd import (
    Array,
    add,
    clear,
    exp,
    get,
    kernel,
    put,
    scratch,
    subroutine,
    thread_share,
)
from recpod.ops.cpu.vectors import LANES, load, spread, store, total, where


def forward(thread: int, threads: int, *arrays: Array) -> None:
    """`arrays` are the arguments of `plain_scan`, and then the result."""
    inputs, y = arrays[:6], arrays[6]
    rows = thread_share(len(y), thread, threads)
    _forward(rows.start, rows.stop, inputs, y, _work_array(2, inputs))


def backward(thread: int, threads: int, *arrays: Array) -> None:
    """`arrays` are the arguments of `plain_scan`, the result's gradient, and then theirs."""
    inputs, d_y, gradients = arrays[:6], arrays[6], arrays[7:]
    rows = thread_share(len(d_y), thread, threads)
    _backward(rows.start, rows.stop, inputs, d_y, *gradients, _work_array(5, inputs))


def _work_array(count: int, inputs: tuple[Array, ...]) -> Array:
    x, rates = inputs[0], inputs[2]
    return scratch(count, x.shape[1] + 1, len(rates), LANES)


@subroutine
def _scan(inputs: tuple[Array, ...], row: int, channel: int, work: Array) -> None:
    """Scan one vector of channels, from `channel` on.

    `work[0, t + 1]` becomes the state after event `t`, and `work[1, t]` the share of the state
    before it that was retained.
    """
    x, steps, rates, write, _, positions = inputs
    left = x.shape[2] - channel
    for t in range(x.shape[1]):
        step = load(steps[row, t], channel, left)
        before, after = work[0, t], work[0, t + 1]
        taken = step * load(x[row, t], channel, left)
        limit = 40 if positions[row, t] else -1  # a window starts with no state
        for n in range(len(rates)):
            decay = step * load(rates[n], channel, left)
            retention = where(decay > limit, 0, exp(0 - decay))
            put(work[1, t], n, retention)
            put(after, n, retention * get(before, n) + taken * write[row, t, n])


@kernel
def _forward(first: int, end: int, inputs: tuple[Array, ...], y: Array, work: Array) -> None:
    read = inputs[4]
    _, length, channels = y.shape
    for row in range(first, end):
        for channel in range(0, channels, LANES):
            _scan(inputs, row, channel, work)
            for t in range(length):
                result = spread(0)
                for n in range(read.shape[2]):
                    result += get(work[0, t + 1], n) * read[row, t, n]
                store(y[row, t], channel, channels - channel, result)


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
    _, length, channels = x.shape
    d_state, d_rate = work[4, 0], work[4, 1]
    for row in range(first, end):
        clear(work[2:4])  # the gradients of `write` and `read`, by lane
        for channel in range(0, channels, LANES):
            left = channels - channel
            _scan(inputs, row, channel, work)
            clear(work[4, :2])
            for t in range(length - 1, -1, -1):
                step, event = load(steps[row, t], channel, left), load(x[row, t], channel, left)
                d_result = load(d_y[row, t], channel, left)
                d_taken = d_step = spread(0)
                for n in range(len(rates)):
                    gradient = get(d_state, n) + d_result * read[row, t, n]
                    d_before = gradient * get(work[1, t], n)
                    d_decay = 0 - d_before * get(work[0, t], n)
                    put(d_state, n, d_before)
                    add(d_rate, n, d_decay * step)
                    add(work[2, t], n, gradient * step * event)
                    add(work[3, t], n, d_result * get(work[0, t + 1], n))
                    d_taken += gradient * write[row, t, n]
                    d_step += d_decay * load(rates[n], channel, left)
                store(d_x[row, t], channel, left, d_taken * step)
                store(d_steps[row, t], channel, left, d_step + d_taken * event)
            for n in range(len(rates)):
                store(d_rates[row, n], channel, left, get(d_rate, n))
        for t in range(length):
            for n in range(len(rates)):
                d_write[row, t, n] = total(get(work[2, t], n))
                d_read[row, t, n] = total(get(work[3, t], n))

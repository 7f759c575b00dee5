"""The softmax loss with all of its gradients, as one CPU kernel.

A thread takes a few hundred targets at a time, and leaves out those without weight. Their logits
are `[tile, target, LANES]`, with the candidates along the lanes, and never leave the kernel.
"""

from typing import NamedTuple

import numpy as np

from recpod.ops.cpu.simd import (
    Array,
    add,
    add_product,
    at_least,
    clear,
    copy,
    exp,
    get,
    inlined,
    kernel,
    product,
    put,
    round_up,
    scratch,
    subroutine,
    thread_share,
    transpose,
)
from recpod.ops.cpu.vectors import (
    LANES,
    Vector,
    lane_numbers,
    largest,
    load,
    spread,
    to_floats,
    total,
    where,
)
from recpod.schema import LOG_STEPS, REPEAT_SIGNALS

_TARGETS_AT_ONCE = 192
"""Where all rows share their candidates. Otherwise the kernel takes a row at a time."""


class _Targets(NamedTuple):
    """Each array's first axis runs over all of the batch's targets."""

    states: Array
    logits: Array
    by_signal: Array  # empty without a repeat term, like `age` and `gap`
    weights: Array
    items: Array
    had: Array
    age: Array
    gap: Array
    losses: Array
    d_states: Array
    d_logits: Array
    d_by_signal: Array


class _SoftmaxBuffers(NamedTuple):
    tiles: Array  # [2, tile, width, LANES]: the candidates' vectors, and their gradients
    vectors: Array  # [candidate, width in whole vectors]
    d_offsets: Array
    chosen: Array  # the targets that are being worked on
    states: Array  # [2, target, width in whole vectors]: with their gradients
    logits: Array
    sums: Array  # [2 + signals, target, LANES]


def run(excludes: bool, thread: int, threads: int, *arrays: Array) -> None:
    """If all rows share their candidates, each thread gives back its own sums of the gradients."""
    states, logits, by_signal, vectors, offsets, weights, items, candidates = arrays[:8]
    had, age, gap, losses, d_states, d_logits, d_by_signal, d_vectors, d_offsets = arrays[8:]
    rows, length, width = states.shape
    inputs = states, logits, by_signal, weights, items, had, age, gap
    outputs = losses, d_states, d_logits, d_by_signal
    targets = _Targets(*(x.reshape(rows * length, *x.shape[2:]) for x in inputs + outputs))
    if len(vectors) == 1:
        share = thread_share(rows * length, thread, threads)
        first, per_set, at_once = share.start, share.stop - share.start, _TARGETS_AT_ONCE
        d_vectors, d_offsets = d_vectors[thread : thread + 1], d_offsets[thread : thread + 1]
    else:
        share = thread_share(rows, thread, threads)
        first, per_set, at_once = share.start * length, length, length
        vectors, offsets, candidates = vectors[share], offsets[share], candidates[share]
        d_vectors, d_offsets = d_vectors[share], d_offsets[share]
    tiles = round_up(vectors.shape[1]) // LANES
    buffers = _SoftmaxBuffers(
        tiles=scratch(2, tiles, width, LANES),
        vectors=scratch(tiles * LANES, round_up(width)),
        d_offsets=scratch(tiles, LANES),
        chosen=scratch(at_once, dtype=np.int32),
        states=scratch(2, at_once, round_up(width)),
        logits=scratch(tiles, at_once, LANES),
        sums=scratch(2 + REPEAT_SIGNALS, at_once, LANES),
    )
    _run(
        targets,
        first,
        per_set,
        vectors,
        offsets,
        candidates,
        excludes,
        d_vectors,
        d_offsets,
        buffers,
    )


@kernel
def _run(
    targets: _Targets,
    first: int,
    per_set: int,
    vectors: Array,
    offsets: Array,
    candidates: Array,
    excludes: bool,
    d_vectors: Array,
    d_offsets: Array,
    buffers: _SoftmaxBuffers,
) -> None:
    """Each set of candidates meets the next `per_set` targets, from the target `first` on."""
    groups, count, width = vectors.shape
    for group in range(groups):
        clear(buffers.tiles[1])
        clear(buffers.d_offsets)
        for column in range(0, count, LANES):
            transpose(buffers.tiles[0, column // LANES], vectors[group, column : column + LANES])
        for column in range(count):
            copy(buffers.vectors[column], 0, vectors[group, column], 0, width)
        chosen, end = 0, first + (group + 1) * per_set
        for target in range(end - per_set, end):
            if targets.weights[target]:
                buffers.chosen[chosen] = target
                copy(buffers.states[0, chosen], 0, targets.states[target], 0, width)
                chosen += 1
            else:
                targets.losses[target] = targets.d_logits[target] = 0
                clear(targets.d_states[target])
                clear(targets.d_by_signal[target])
            if chosen == len(buffers.chosen) or target == end - 1:
                _compute_logits(
                    targets, buffers, chosen, offsets[group], candidates[group], excludes
                )
                _compute_losses(targets, buffers, chosen)
                _compute_gradients(targets, buffers, chosen, count)
                chosen = 0
        for column in range(0, count, LANES):
            filled = min(count - column, LANES)
            transpose(
                d_vectors[group, column : column + filled],
                buffers.tiles[1, column // LANES, :, :filled],
            )
        copy(d_offsets[group], 0, buffers.d_offsets, 0, count)


@inlined
def _signals(targets: _Targets, offset: int, count: int) -> tuple[Vector, ...]:
    """What `scores.repeat_signals` gives, for `count` candidates from a flat `offset` on."""
    had = to_floats(load(targets.had, offset, count)) * (1 / LOG_STEPS)
    age = to_floats(load(targets.age, offset, count)) * (1 / LOG_STEPS)
    gap = to_floats(load(targets.gap, offset, count)) * (1 / LOG_STEPS)
    return where(had > 0, 1, 0), had, age * (1 / 4), gap * (1 / 16), where(gap == 1, 1, 0)


@subroutine
def _compute_logits(
    targets: _Targets,
    buffers: _SoftmaxBuffers,
    chosen: int,
    offsets: Array,
    candidates: Array,
    excludes: bool,
) -> None:
    peaks = buffers.sums[0]
    count, width = len(offsets), targets.states.shape[1]
    for row in range(chosen):
        put(peaks, row, spread(targets.logits[buffers.chosen[row]]))
    for column in range(0, count, LANES):
        logits, left = buffers.logits[column // LANES], count - column
        product(logits, buffers.states[0, :chosen, :width], buffers.tiles[0, column // LANES])
        offset, items = load(offsets, column, left), load(candidates, column, left)
        for row in range(chosen):
            target = buffers.chosen[row]
            logit = get(logits, row) + offset
            competes = items != targets.items[target]
            if excludes:
                competes = competes & (load(targets.had, target * count + column, left) == 0)
            if targets.by_signal.size:
                signals = _signals(targets, target * count + column, left)
                for signal in range(REPEAT_SIGNALS):
                    logit += signals[signal] * targets.by_signal[target, signal]
            logit = where(competes & (lane_numbers() < left), logit, -np.inf)
            put(logits, row, logit)
            put(peaks, row, at_least(get(peaks, row), logit))


@subroutine
def _compute_losses(targets: _Targets, buffers: _SoftmaxBuffers, chosen: int) -> None:
    """Leave each logit's exponential in its place, and in `sums[0]` what makes that a gradient."""
    peaks, totals = buffers.sums[0], buffers.sums[1]
    clear(buffers.sums[1:])
    for row in range(chosen):
        put(peaks, row, spread(largest(get(peaks, row))))
    for tile in range(len(buffers.logits)):
        logits = buffers.logits[tile]
        for row in range(chosen):
            below = get(logits, row) - get(peaks, row)
            put(logits, row, where(below < -40, 0, exp(below)))
            add(totals, row, get(logits, row))
    for row in range(chosen):
        target = buffers.chosen[row]
        below, rivals = targets.logits[target] - peaks[row, 0], total(get(totals, row))
        whole = np.exp(below) + rivals
        targets.losses[target] = targets.weights[target] * (np.log(whole) - below)
        targets.d_logits[target] = -targets.weights[target] * rivals / whole
        put(peaks, row, spread(targets.weights[target] / whole))


@subroutine
def _compute_gradients(
    targets: _Targets, buffers: _SoftmaxBuffers, chosen: int, count: int
) -> None:
    width, d_states = targets.states.shape[1], buffers.states[1]
    clear(d_states)
    for column in range(0, count, LANES):
        tile, d_offset = column // LANES, spread(0)
        d_logits = buffers.logits[tile]
        for row in range(chosen):
            gradient = get(d_logits, row) * get(buffers.sums[0], row)
            put(d_logits, row, gradient)
            d_offset += gradient
            if targets.by_signal.size:
                signals = _signals(targets, buffers.chosen[row] * count + column, count - column)
                for signal in range(REPEAT_SIGNALS):
                    add(buffers.sums[2 + signal], row, gradient * signals[signal])
        add(buffers.d_offsets, tile, d_offset)
        add_product(d_states, d_logits[:chosen], buffers.vectors[column : column + LANES])
        add_product(buffers.tiles[1, tile], buffers.states[0, :chosen, :width].T, d_logits)
    for row in range(chosen):
        target = buffers.chosen[row]
        copy(targets.d_states[target], 0, d_states[row], 0, width)
        for signal in range(targets.d_by_signal.shape[1]):
            targets.d_by_signal[target, signal] = total(get(buffers.sums[2 + signal], row))

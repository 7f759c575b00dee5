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
    part,
    product,
    put,
    round_up,
    scratch,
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

_TARGETS = 192
"""At a time, where all rows share their candidates."""


class _Targets(NamedTuple):
    """Each array's first axis runs over all of the batch's."""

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


class _Work(NamedTuple):
    standing: Array  # [2, tile, width, LANES]: the candidates, and their gradients
    lying: Array  # [candidate, width in whole vectors]
    d_offsets: Array
    chosen: Array
    states: Array  # [2, target, width in whole vectors]: with their gradients
    logits: Array
    sums: Array  # [2 + signals, target, LANES]


def run(excludes: bool, share: int, shares: int, *arrays: Array) -> None:
    """Candidates that all rows share get their gradients by thread."""
    states, logits, by_signal, vectors, offsets, weights, items, candidates, *rest = arrays
    *codes, losses, d_states, d_logits, d_by_signal, d_vectors, d_offsets = rest
    (rows, length, width), count = states.shape, vectors.shape[1]
    own = states, logits, by_signal, weights, items, *codes, losses, d_states, d_logits, d_by_signal
    targets = _Targets(*(array.reshape(rows * length, *array.shape[2:]) for array in own))
    shared, tiles, wide = len(vectors) == 1, round_up(count) // LANES, round_up(width)
    most = _TARGETS if shared else length
    work = _Work(
        scratch(2, tiles, width, LANES),
        scratch(tiles * LANES, wide),
        scratch(tiles, LANES),
        scratch(most, dtype=np.int32),
        scratch(2, most, wide),
        scratch(tiles, most, LANES),
        scratch(2 + REPEAT_SIGNALS, most, LANES),
    )
    units = rows * length if shared else rows
    first, end = share * units // shares, (share + 1) * units // shares
    mine = slice(share, share + 1) if shared else slice(first, end)
    given = (array if shared else array[mine] for array in (vectors, offsets, candidates))
    span = (first, end - first) if shared else (first * length, length)
    _run(targets, *span, *given, excludes, d_vectors[mine], d_offsets[mine], work)


@kernel
def _run(
    targets: _Targets,
    first: int,
    each: int,
    vectors: Array,
    offsets: Array,
    candidates: Array,
    excludes: bool,
    d_vectors: Array,
    d_offsets: Array,
    work: _Work,
) -> None:
    """From the target `first` on, `each` of them meet each set of candidates."""
    sets, count, width = vectors.shape
    for own in range(sets):
        clear(work.standing[1])
        clear(work.d_offsets)
        for at in range(0, count, LANES):
            transpose(work.standing[0, at // LANES], vectors[own, at : at + LANES])
        for at in range(count):
            copy(work.lying[at], 0, vectors[own, at], 0, width)
        chosen, end = 0, first + (own + 1) * each
        for target in range(end - each, end):
            if targets.weights[target]:
                work.chosen[chosen] = target
                copy(work.states[0, chosen], 0, targets.states[target], 0, width)
                chosen += 1
            else:
                targets.losses[target] = targets.d_logits[target] = 0
                clear(targets.d_states[target])
                clear(targets.d_by_signal[target])
            if chosen == len(work.chosen) or target == end - 1:
                _find_logits(targets, work, chosen, offsets[own], candidates[own], excludes)
                _find_losses(targets, work, chosen)
                _find_gradients(targets, work, chosen, count)
                chosen = 0
        for at in range(0, count, LANES):
            real = min(count - at, LANES)
            transpose(d_vectors[own, at : at + real], work.standing[1, at // LANES, :, :real])
        copy(d_offsets[own], 0, work.d_offsets, 0, count)


@inlined
def _signals(targets: _Targets, at: int, count: int) -> tuple[Vector, ...]:
    """Those of `scores.repeat_signals`."""
    had = to_floats(load(targets.had, at, count)) * (1 / LOG_STEPS)
    age = to_floats(load(targets.age, at, count)) * (1 / LOG_STEPS)
    gap = to_floats(load(targets.gap, at, count)) * (1 / LOG_STEPS)
    return where(had > 0, 1, 0), had, age * (1 / 4), gap * (1 / 16), where(gap == 1, 1, 0)


@part
def _find_logits(
    targets: _Targets, work: _Work, chosen: int, offsets: Array, candidates: Array, excludes: bool
) -> None:
    peaks, count, width = work.sums[0], len(offsets), targets.states.shape[1]
    for row in range(chosen):
        put(peaks, row, spread(targets.logits[work.chosen[row]]))
    for at in range(0, count, LANES):
        logits, left = work.logits[at // LANES], count - at
        product(logits, work.states[0, :chosen, :width], work.standing[0, at // LANES])
        offset, items = load(offsets, at, left), load(candidates, at, left)
        for row in range(chosen):
            target = work.chosen[row]
            logit, competes = get(logits, row) + offset, items != targets.items[target]
            if excludes:
                competes = competes & (load(targets.had, target * count + at, left) == 0)
            if targets.by_signal.size:
                signals = _signals(targets, target * count + at, left)
                for signal in range(REPEAT_SIGNALS):
                    logit += signals[signal] * targets.by_signal[target, signal]
            logit = where(competes & (lane_numbers() < left), logit, -np.inf)
            put(logits, row, logit)
            put(peaks, row, at_least(get(peaks, row), logit))


@part
def _find_losses(targets: _Targets, work: _Work, chosen: int) -> None:
    """Leave each logit's exponential in its place, and in `sums[0]` what makes that a gradient."""
    peaks, totals = work.sums[0], work.sums[1]
    clear(work.sums[1:])
    for row in range(chosen):
        put(peaks, row, spread(largest(get(peaks, row))))
    for tile in range(len(work.logits)):
        logits = work.logits[tile]
        for row in range(chosen):
            below = get(logits, row) - get(peaks, row)
            put(logits, row, where(below < -40, 0, exp(below)))
            add(totals, row, get(logits, row))
    for row in range(chosen):
        target = work.chosen[row]
        below, rivals = targets.logits[target] - peaks[row, 0], total(get(totals, row))
        whole = np.exp(below) + rivals
        targets.losses[target] = targets.weights[target] * (np.log(whole) - below)
        targets.d_logits[target] = -targets.weights[target] * rivals / whole
        put(peaks, row, spread(targets.weights[target] / whole))


@part
def _find_gradients(targets: _Targets, work: _Work, chosen: int, count: int) -> None:
    width, d_states = targets.states.shape[1], work.states[1]
    clear(d_states)
    for at in range(0, count, LANES):
        tile, d_offset = at // LANES, spread(0)
        d_logits = work.logits[tile]
        for row in range(chosen):
            gradient = get(d_logits, row) * get(work.sums[0], row)
            put(d_logits, row, gradient)
            d_offset += gradient
            if targets.by_signal.size:
                signals = _signals(targets, work.chosen[row] * count + at, count - at)
                for signal in range(REPEAT_SIGNALS):
                    add(work.sums[2 + signal], row, gradient * signals[signal])
        add(work.d_offsets, tile, d_offset)
        add_product(d_states, d_logits[:chosen], work.lying[at : at + LANES])
        add_product(work.standing[1, tile], work.states[0, :chosen, :width].T, d_logits)
    for row in range(chosen):
        target = work.chosen[row]
        copy(targets.d_states[target], 0, d_states[row], 0, width)
        for signal in range(targets.d_by_signal.shape[1]):
            targets.d_by_signal[target, signal] = total(get(work.sums[2 + signal], row))

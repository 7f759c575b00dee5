"""Rows between devices by all-to-all. Both functions run inside `Devices.per_device`.

A round carries up to `capacity` rows between each pair of devices. Rounds go on until all rows have
gone, so skewed ids cost time, and are never dropped.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from recpod.distributed.devices import ACROSS, AXES, WITHIN
from recpod.embedding.banks.stack import StackState, take
from recpod.ops.sums import NO_ROW
from recpod.schema import AnyArray

Values = TypeVar("Values", jax.Array, StackState)
"""An array, or several by name, with one entry for each row."""


class Route(NamedTuple):
    """Device `d` has `rows[starts[d] : ends[d]]`: distinct, rising rows of its own stack."""

    rows: AnyArray
    starts: AnyArray
    ends: AnyArray


def fetch(route: Route, capacity: int, serve: Callable[[jax.Array], Values]) -> Values:
    """For each of the route's rows, what `serve(rows)` gives on the device that has it."""
    if len(route.starts) == 1:
        return serve(route.rows)

    # Each row gathers its answer, since a TPU would sort for a scatter.
    homes = jnp.zeros_like(route.rows).at[route.ends].add(1, mode="drop").cumsum()
    depths = jnp.arange(len(homes)) - take(route.starts, homes)

    def one_round(turn: jax.Array, fetched: Values) -> Values:
        indices = route.starts[:, None] + turn * capacity + jnp.arange(capacity)
        requests = jnp.where(indices < route.ends[:, None], take(route.rows, indices), NO_ROW)
        served = serve(_all_to_all(requests))
        reply_slots = homes * capacity + depths % capacity
        due = (depths // capacity == turn)[:, None]

        def merge(array: jax.Array, replies: jax.Array) -> jax.Array:
            replies = _all_to_all(replies).reshape(-1, replies.shape[-1])
            return jnp.where(due, take(replies, reply_slots), array)

        return jax.tree.map(merge, fetched, served)

    rounds = -(-jax.lax.pmax((route.ends - route.starts).max(), AXES) // capacity)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(serve, route.rows))
    return jax.lax.fori_loop(0, rounds, one_round, zeros)


def deliver(
    route: Route,
    capacity: int,
    values: Values,
    receive: Callable[[StackState, jax.Array, Values], StackState],
    state: StackState,
) -> StackState:
    """Send each row's `values` to its device, where `receive(state, rows, values)` takes them.

    `rows` is filled up with `NO_ROW`. All devices' copies of a row come in the same call, so an
    optimizer sees their sum: a round stops before the lowest row that a sender has no room for.
    """
    if len(route.starts) == 1:
        return receive(state, route.rows, values)

    def exchange(by_device: jax.Array) -> jax.Array:
        return _all_to_all(by_device).reshape(-1, *by_device.shape[2:])

    def one_round(carry: Any) -> Any:
        state, cursors, _ = carry
        indices = cursors[:, None] + jnp.arange(capacity + 1)
        waiting = jnp.where(indices < route.ends[:, None], take(route.rows, indices), NO_ROW)
        limits = jax.lax.pmin(waiting[:, -1], AXES)
        due = waiting[:, :-1] < limits[:, None]
        sent_rows = jnp.where(due, waiting[:, :-1], NO_ROW)
        sent_values = jax.tree.map(lambda array: take(array, indices[:, :-1]), values)
        state = receive(state, exchange(sent_rows), jax.tree.map(exchange, sent_values))
        return state, cursors + due.sum(1), (limits < NO_ROW).any()

    return jax.lax.while_loop(lambda carry: carry[2], one_round, (state, route.starts, True))[0]


def _all_to_all(parts: jax.Array) -> jax.Array:
    """Send `parts[d]` to device `d`, first within each slice and then across the slices.

    So a device sends one message to each other slice, and not one to each of that slice's devices.
    """
    grid = parts.reshape(jax.lax.axis_size(ACROSS), -1, *parts.shape[1:])
    for axis, name in ((1, WITHIN), (0, ACROSS)):
        if grid.shape[axis] > 1:
            grid = jax.lax.all_to_all(grid, name, axis, axis)
    return grid.reshape(parts.shape)

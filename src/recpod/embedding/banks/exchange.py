"""Rows between devices by all-to-all. Both functions run inside `Devices.each`.

A round carries up to `capacity` rows between each pair of devices. Rounds go on until all rows have
gone, so skewed ids cost time, and are never dropped.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from recpod.distributed.devices import ACROSS, AXES, WITHIN
from recpod.embedding.banks.stack import NO_ROW, take
from recpod.schema import AnyArray


class Route(NamedTuple):
    """Device `d` has `rows[starts[d] : ends[d]]`: distinct, rising rows of its own stack."""

    rows: AnyArray
    starts: AnyArray
    ends: AnyArray


def fetch(route: Route, capacity: int, serve: Callable[[jax.Array], Any]) -> Any:
    """For each of the route's rows, what `serve(rows)` gives on the device that has it."""
    if len(route.starts) == 1:
        return serve(route.rows)

    # Each row gathers its answer, since a TPU would sort for a scatter.
    homes = jnp.zeros_like(route.rows).at[route.ends].add(1, mode="drop").cumsum()
    depths = jnp.arange(len(homes)) - take(route.starts, homes)

    def one_round(turn: jax.Array, found: Any) -> Any:
        at = route.starts[:, None] + turn * capacity + jnp.arange(capacity)
        served = serve(_swap(jnp.where(at < route.ends[:, None], take(route.rows, at), NO_ROW)))
        places, due = homes * capacity + depths % capacity, (depths // capacity == turn)[:, None]

        def add(array: jax.Array, part: jax.Array) -> jax.Array:
            return jnp.where(due, take(_swap(part).reshape(-1, part.shape[-1]), places), array)

        return jax.tree.map(add, found, served)

    rounds = -(-jax.lax.pmax((route.ends - route.starts).max(), AXES) // capacity)
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(serve, route.rows))
    return jax.lax.fori_loop(0, rounds, one_round, nothing)


def deliver(
    route: Route, capacity: int, values: Any, receive: Callable[[Any, Any, Any], Any], state: Any
) -> Any:
    """Send each row's `values` to its device, where `receive(state, rows, values)` takes them.

    `rows` is filled up with `NO_ROW`. All devices' copies of a row come in the same call, so an
    optimizer sees their sum: a round stops before the lowest row that a sender has no room for.
    """
    if len(route.starts) == 1:
        return receive(state, route.rows, values)

    def one_round(carry: Any) -> Any:
        state, cursors, _ = carry
        at = cursors[:, None] + jnp.arange(capacity + 1)
        waiting = jnp.where(at < route.ends[:, None], take(route.rows, at), NO_ROW)
        limits = jax.lax.pmin(waiting[:, -1], AXES)
        due = waiting[:, :-1] < limits[:, None]
        sent = (
            jnp.where(due, waiting[:, :-1], NO_ROW),
            jax.tree.map(lambda array: take(array, at[:, :-1]), values),
        )
        came = jax.tree.map(lambda part: _swap(part).reshape(-1, *part.shape[2:]), sent)
        return receive(state, *came), cursors + due.sum(1), (limits < NO_ROW).any()

    return jax.lax.while_loop(lambda carry: carry[2], one_round, (state, route.starts, True))[0]


def _swap(parts: jax.Array) -> jax.Array:
    """First within each slice. Then a device sends one message to each other slice, and not one
    to each of its devices."""
    grid = parts.reshape(jax.lax.axis_size(ACROSS), -1, *parts.shape[1:])
    for axis, name in ((1, WITHIN), (0, ACROSS)):
        if grid.shape[axis] > 1:
            grid = jax.lax.all_to_all(grid, name, axis, axis)
    return grid.reshape(parts.shape)

"""The logits of candidates after a history, and the softmax loss over them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from recpod.ops import target
from recpod.ops.cpu import calling as cpu
from recpod.ops.cpu import softmax as softmax_cpu
from recpod.schema import LOG_STEPS, Repeats


def repeat_signals(repeats: Repeats) -> tuple[jax.Array, ...]:
    """Whether the user had an item, how often, how many events and how long ago, and whether at
    this very moment. A table of buckets would cost a scatter as large as the logits."""
    had, age, gap = (code.astype(jnp.float32) / LOG_STEPS for code in repeats)
    return had > 0, had, age / 4, gap / 16, gap == 1


def logits_of(
    states: jax.Array,
    vectors: jax.Array,
    bias: jax.Array,
    by_signal: jax.Array | None,
    repeats: Repeats,
) -> jax.Array:
    """States `[..., t, width]` against vectors `[..., n, width]`: float32 `[..., t, n]`.

    `by_signal` is `[..., t, signals]`: the weight that each state gives to each repeat signal.
    """
    dots = jnp.einsum("...td,...nd->...tn", states, vectors, preferred_element_type="float32")
    logits = checkpoint_name(dots, "logits") + bias[..., None, :]
    for at, signal in enumerate(() if by_signal is None else repeat_signals(repeats)):
        logits += by_signal[..., at, None] * signal  # type: ignore[index]
    return logits


class SoftmaxInputs(NamedTuple):
    """Targets `[rows, length]`, and their rivals: `[rows, n]`, or `[1, n]` for all rows."""

    states: jax.Array
    target_logits: jax.Array
    by_signal: jax.Array | None
    vectors: jax.Array
    offsets: jax.Array  # each rival's bias, less the log of how often a sample has it
    weights: jax.Array
    targets: jax.Array  # as catalogue positions, like the next
    rivals: jax.Array
    repeats: Repeats

    def rival_logits(self, excludes: bool) -> jax.Array:
        """-inf for the target's own item, and if `excludes` for whatever the user had."""
        competes = self.rivals[:, None, :] != self.targets[:, :, None]
        if excludes:
            competes &= self.repeats.had == 0
        logits = logits_of(self.states, self.vectors, self.offsets, self.by_signal, self.repeats)
        return jnp.where(competes, logits, -jnp.inf)


def softmax_loss(target: jax.Array, rivals: jax.Array) -> jax.Array:
    """Cross-entropy of the `target` logit `[...]` against those of its `rivals` `[..., n]`."""
    peak = jax.lax.stop_gradient(jnp.maximum(target, rivals.max(-1)))
    total = jnp.exp(target - peak) + jnp.exp(rivals - peak[..., None]).sum(-1)
    return jnp.log(total) + peak - target


def total_softmax_loss(contest: SoftmaxInputs, excludes: bool) -> jax.Array:
    """The weighted sum over the targets, by the fused kernel on a CPU."""
    if not target.current().on_cpu:
        losses = softmax_loss(contest.target_logits, contest.rival_logits(excludes))
        return (losses * contest.weights).sum()
    none = jnp.zeros((*contest.weights.shape, 0), jnp.uint8)
    floats = (none if own is None else own for own in contest[:5])
    codes = (none if own is None else own for own in contest.repeats)
    items = contest.targets.astype(jnp.int32), contest.rivals.astype(jnp.int32)
    rest = contest.weights, *items, *codes
    return _fused(excludes, tuple(own.astype(jnp.float32) for own in floats), rest)


def _forward(excludes: bool, floats: Any, rest: Any) -> tuple[jax.Array, list[jax.Array]]:
    (rows, length), shared = floats[1].shape, len(floats[3]) == 1
    threads = min(cpu.cores(), -(-rows * length // 64) if shared else rows)
    shapes = [own.shape for own in (floats[1], *floats[:3])]
    shapes += [(threads if shared else rows, *own.shape[1:]) for own in floats[3:]]
    kernel = functools.partial(softmax_cpu.run, excludes)
    losses, *gradients = cpu.call(kernel, shapes, *floats, *rest, threads=threads)
    gradients[3:] = [own.sum(0, keepdims=True) if shared else own for own in gradients[3:]]
    return losses.sum(), gradients


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(excludes: bool, floats: Any, rest: Any) -> jax.Array:
    return _forward(excludes, floats, rest)[0]


_fused.defvjp(_forward, lambda _, gradients, scale: (tuple(g * scale for g in gradients), None))

"""The logits of candidates after a history, and the softmax loss over them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from recpod.ops import target
from recpod.ops.cpu import calling
from recpod.ops.cpu import softmax as softmax_cpu
from recpod.schema import LOG_STEPS, Repeats

_Arrays = tuple[jax.Array, ...]


def repeat_signals(repeats: Repeats) -> tuple[jax.Array, ...]:
    """Whether a user had an item, how often, how many events ago, how long ago, and if just now.

    These are numbers and not buckets, because a table of buckets would cost a scatter as large as
    the logits.
    """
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
    if by_signal is not None:
        for index, signal in enumerate(repeat_signals(repeats)):
            logits += by_signal[..., index, None] * signal
    return logits


class SoftmaxInputs(NamedTuple):
    """Targets `[rows, length]`, and their rivals: `[rows, n]`, or `[1, n]` for all rows."""

    states: jax.Array
    target_logits: jax.Array
    by_signal: jax.Array | None
    vectors: jax.Array
    offsets: jax.Array  # each rival's bias, less the log of how often a sample has it
    weights: jax.Array
    targets: jax.Array  # these and the rivals are positions in the catalogue
    rivals: jax.Array
    repeats: Repeats

    def rival_logits(self, excludes: bool) -> jax.Array:
        """They are -inf for the target's own item, and with `excludes` for all the user had."""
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


def total_softmax_loss(inputs: SoftmaxInputs, excludes: bool) -> jax.Array:
    """The weighted sum of the targets' losses. A CPU computes it in the fused kernel."""
    if not target.current().on_cpu:
        losses = softmax_loss(inputs.target_logits, inputs.rival_logits(excludes))
        return (losses * inputs.weights).sum()
    empty = jnp.zeros((*inputs.weights.shape, 0), jnp.uint8)
    by_signal = empty if inputs.by_signal is None else inputs.by_signal
    floats = inputs.states, inputs.target_logits, by_signal, inputs.vectors, inputs.offsets
    repeats = [empty if codes is None else codes for codes in inputs.repeats]
    targets, rivals = inputs.targets.astype(jnp.int32), inputs.rivals.astype(jnp.int32)
    constants = inputs.weights, targets, rivals, *repeats
    return _fused(excludes, tuple(array.astype(jnp.float32) for array in floats), constants)


def _forward(excludes: bool, floats: _Arrays, constants: _Arrays) -> tuple[jax.Array, _Arrays]:
    """The loss, and the gradients of `floats`, which the kernel computes in the same pass."""
    states, target_logits, by_signal, vectors, offsets = floats
    rows, length = target_logits.shape
    shared = len(vectors) == 1
    threads = min(calling.cores(), -(-rows * length // 64) if shared else rows)
    sets = threads if shared else rows
    shapes = [target_logits.shape, states.shape, target_logits.shape, by_signal.shape]
    shapes += [(sets, *vectors.shape[1:]), (sets, *offsets.shape[1:])]
    kernel = functools.partial(softmax_cpu.run, excludes)
    results = calling.call(kernel, shapes, *floats, *constants, threads=threads)
    losses, d_states, d_logits, d_by_signal, d_vectors, d_offsets = results
    if shared:
        d_vectors, d_offsets = d_vectors.sum(0, keepdims=True), d_offsets.sum(0, keepdims=True)
    return losses.sum(), (d_states, d_logits, d_by_signal, d_vectors, d_offsets)


def _backward(excludes: bool, gradients: _Arrays, d_loss: jax.Array) -> tuple[_Arrays, None]:
    return tuple(gradient * d_loss for gradient in gradients), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(excludes: bool, floats: _Arrays, constants: _Arrays) -> jax.Array:
    return _forward(excludes, floats, constants)[0]


_fused.defvjp(_forward, _backward)

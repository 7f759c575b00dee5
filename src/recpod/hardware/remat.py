"""What the backward pass does about each named activation: keep, offload or recompute it."""

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal

import jax

from recpod.errors import RecpodError, quote, suggest
from recpod.hardware.jaxprs import activation_names, stages

__all__ = ["Remat"]

Action = Literal["save", "offload", "recompute"]


@dataclass(frozen=True)
class Remat:
    """Regular expressions, matched in full against the names from `checkpoint_name`.

    `offload` keeps an activation in the host's memory. `recompute` wins over `offload`, and
    `offload` over `save`. Names that no pattern matches are saved, unless `save` is given: then
    they are recomputed. Whatever has no name is always recomputed.

        loss = Remat(save=r"block\\d+/input", offload=".*/attention").wrap(loss)
    """

    save: str | None = None
    """The pattern of the activations to keep on the device."""
    offload: str | None = None
    """The pattern of the activations to move to host memory."""
    recompute: str | None = None
    """The pattern of the activations to recompute in the backward pass."""

    def __post_init__(self) -> None:
        for action, pattern in self._patterns().items():
            try:
                re.compile(pattern)
            except (re.error, TypeError, OverflowError) as error:
                raise RecpodError(
                    f"Remat's {action} pattern {quote(pattern)} is no regular expression: {error}."
                ) from None

    def __str__(self) -> str:
        return ", ".join(f"{action}s {pattern}" for action, pattern in self._patterns().items())

    def actions(self, names: Iterable[str]) -> dict[str, Action]:
        """Return a dict of each name's action. A pattern that matches no name is an error."""
        names = list(dict.fromkeys(names))
        actions: dict[str, Action] = dict.fromkeys(names, "recompute" if self.save else "save")
        for action, pattern in self._patterns().items():
            matched = [name for name in names if re.fullmatch(pattern, name)]
            if not matched:
                raise RecpodError(
                    f"Remat's {action} pattern {quote(pattern)} matches no activation's whole "
                    f"name. {suggest(pattern, names) if names else 'The model names none.'}"
                )
            actions |= dict.fromkeys(matched, action)
        return actions

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function` under this policy, with the same results and gradients.

        Its arguments must be trees of arrays. Each stretch between kept activations, such as a
        block, gets its own `jax.checkpoint`. Under a single one, XLA would fetch and recompute
        everything at once, and save no memory.
        """

        @functools.wraps(function)
        def wrapped(*arguments: Any, **named: Any) -> Any:
            traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments, **named)
            program = traced.jaxpr
            actions = self.actions(activation_names(program))
            saved = [name for name, action in actions.items() if action == "save"]
            offloaded = [name for name, action in actions.items() if action == "offload"]
            policy = jax.checkpoint_policies.save_and_offload_only_these_names(
                names_which_can_be_saved=saved,
                names_which_can_be_offloaded=offloaded,
                offload_src="device",
                offload_dst="pinned_host",
            )
            known = dict(zip(program.constvars, traced.consts, strict=True))
            known |= zip(program.invars, jax.tree.leaves((arguments, named)), strict=True)
            for stage in stages(program, {*saved, *offloaded}):
                run = functools.partial(jax.core.eval_jaxpr, stage, ())
                inputs = [known[variable] for variable in stage.invars]
                results = _with_barriers(jax.checkpoint(run, policy=policy))(*inputs)
                if stage.outvars != program.outvars:
                    known[stage.outvars[0]] = results[0]
            return jax.tree.unflatten(jax.tree.structure(shapes), results)

        return wrapped

    def _patterns(self) -> dict[Any, str]:
        return {action: pattern for action, pattern in asdict(self).items() if pattern is not None}


def _with_barriers(stage: Callable[..., Any]) -> Callable[..., Any]:
    """`stage`, whose forward and backward passes each end before the next stage's begin.

    Otherwise XLA puts off the copies to the host and the weights' gradients, and until then holds
    the activations that they read.
    """

    def barrier(tree: Any) -> Any:
        leaves, structure = jax.tree.flatten(tree)
        by_index = dict(enumerate(leaves))
        real = {i: leaf for i, leaf in by_index.items() if jax.typeof(leaf).dtype != jax.float0}
        by_index |= jax.lax.optimization_barrier(real)
        return jax.tree.unflatten(structure, by_index.values())

    ordered = jax.custom_vjp(stage)
    ordered.defvjp(
        lambda *inputs: barrier(jax.vjp(stage, *inputs)),
        lambda backward, gradients: barrier(backward(gradients)),
    )
    return ordered

"""Parts of the step under the TPU's own compiler. Nothing runs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from compilers import table_copies, virtual
from recpod import RecpodError
from recpod.distributed.devices import AXES, COPIED, SPLIT
from recpod.embedding.backend import InitialRows
from recpod.errors import TooLargeError
from recpod.hardware import compiler
from recpod.hardware.accelerators import CHIPS, find_accelerator
from recpod.hardware.rules import RULES, choose
from recpod.hardware.settings import HardwareConfig
from recpod.ops.attention import attention, plain_attention
from recpod.ops.attention_check import made_up, with_gradients
from recpod.ops.target import Target, targeting
from recpod.planning import hlo
from recpod.training.compiling import compile_step

pytestmark = pytest.mark.tpu
TPUS = [f"{chip.name}-8" for chip in CHIPS.values() if chip.platform == "tpu"]


def compiled(function, *arguments, on="v6e-1"):
    devices = virtual(on)
    program = devices.per_device(lambda *inputs: function(*inputs), SPLIT, SPLIT)
    with targeting(Target("tpu", "kernel")):
        return compile_step(program.lower(*devices.split_shapes(arguments)))


def temporary_bytes(way, shape, precision, **options):
    inputs = made_up(shape, jnp.dtype(precision))
    both = compiled(functools.partial(with_gradients, way), *inputs, **options)
    return both.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    ("on", "shape", "precision"),
    [
        ("v6e-1", (4, 200, 2, 32), "bfloat16"),
        ("v5e-1", (1, 16, 1, 50), "float32"),
        ("v5p-8", (2, 300, 4, 128), "float32"),
        ("tpu7x-8", (2, 300, 4, 128), "bfloat16"),
    ],
)
def test_the_attention_kernel_compiles_and_stores_no_square(on, shape, precision):
    assert temporary_bytes(attention, shape, precision, on=on) < 2**24


def test_the_kernel_takes_a_tenth_of_plain_attentions_memory():
    kernel, plain = (
        temporary_bytes(way, (2, 8192, 1, 128), "bfloat16") for way in (attention, plain_attention)
    )
    assert 10 * kernel < plain


@pytest.mark.parametrize(("on", "width"), [("v6e-1", 16), ("v6e-4", 65)])
def test_no_table_is_copied_or_rounded_whole(on, width):
    assert table_copies(on, "sharded", width) == []


def test_sparse_core_compiles_and_copies_no_table():
    pytest.importorskip("jax_tpu_embedding")
    frozen = {"t": InitialRows(np.arange(0), 20, True, np.zeros((0, 20)).__getitem__)}
    assert table_copies("v6e-4", "sparsecore", 20, frozen) == []


def test_a_whole_copy_is_noticed():
    table = jax.ShapeDtypeStruct((1 << 20, 64), np.float32)  # a width that a TPU holds by columns
    text = compiled(lambda t, rows: t[rows], np.zeros(table.shape, table.dtype), np.arange(4096))
    assert hlo.whole_copies(text.as_text(), [table], 1)


@pytest.mark.parametrize("slices", [1, 2])
@pytest.mark.parametrize("name", TPUS)
def test_each_rules_options_compile(name, slices):
    devices = virtual(name, slices)
    choice = choose(devices.accelerator, HardwareConfig())
    assert all(option.is_supported for option in choice.rule.options), (
        "try this libtpu, and list it"
    )
    assert bool(choice.options) == (slices > 1)
    add = devices.per_device(
        lambda x: jax.lax.psum(x @ x, AXES), SPLIT, COPIED, compiler_options=choice.options or None
    )
    text = compile_step(add.lower(devices.split_shapes(np.eye(128)))).as_text()
    assert ("between slices" in hlo.collectives(text)) == (slices > 1)


def test_no_rule_has_options_that_are_not_compiled_here():
    tried = {choose(find_accelerator(n, s), HardwareConfig()).rule for n in TPUS for s in (1, 2)}
    assert all(rule in tried for rule in RULES if any(option.libtpu for option in rule.options))


def test_a_set_that_the_compiler_refuses_is_a_clear_error():
    devices = virtual("v6e-4")
    for asked in [
        ["xla_tpu_no_such_option=1"],
        [
            "xla_enable_async_all_gather=true",
            "xla_tpu_enable_async_collective_fusion=true",
            "xla_tpu_enable_async_collective_fusion_fuse_all_gather=true",
        ],
    ]:
        options = compiler.program_options((), asked)
        add = devices.per_device(lambda x: x + 1, SPLIT, SPLIT, compiler_options=options)
        with pytest.raises(RecpodError, match="The compiler refuses an option"):
            compile_step(add.lower(devices.split_shapes(np.eye(8))))


def test_a_program_beyond_the_chips_memory_says_what_it_needs():
    def large(x):
        return jax.lax.optimization_barrier(jnp.broadcast_to(x, (10 << 20, 1024))).sum(0)

    with pytest.raises(TooLargeError) as refusal:
        compiled(large, np.zeros(1024, np.float32))
    assert refusal.value.needed == pytest.approx(40 << 30, rel=0.01)

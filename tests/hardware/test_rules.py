import os
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from recpod import RecpodError
from recpod.config import build
from recpod.embedding.choice import find_backend
from recpod.hardware import compiler
from recpod.hardware.accelerators import CHIPS, detect, find_accelerator
from recpod.hardware.rules import RULES, choose
from recpod.hardware.settings import HardwareConfig
from recpod.training.compiling import check_batch

TRACER = "megascale_grpc_enable_xor_tracer"
NAMES = [f"{chip.name}-{size}" for chip in CHIPS.values() for size in chip.sizes]


def choice_for(name, slices=1, **hardware):
    return choose(find_accelerator(name, slices), build(HardwareConfig, hardware, "hardware"))


@pytest.fixture
def libtpu(monkeypatch):
    """Sets the installed version, in a process where JAX has not started."""
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "")
    monkeypatch.delitem(sys.modules, "jax._src.xla_bridge")
    return lambda *version: monkeypatch.setattr(compiler, "libtpu_version", lambda: version)


@pytest.mark.parametrize(
    ("name", "slices", "mesh", "precision", "remat"),
    [
        ("cpu", 1, (1, 1), "float32", False),
        ("v6e-256", 4, (4, 256), "bfloat16", True),
        ("TPU-V5litepod-4x4", 1, (1, 16), "bfloat16", True),
        ("v5p-8", 1, (1, 4), "bfloat16", True),  # its name counts cores, two to a chip
        ("h100-8", 2, (2, 8), "bfloat16", True),
    ],
)
def test_a_name_leads_to_its_rule(name, slices, mesh, precision, remat):
    choice = choice_for(name, slices)
    assert (choice.mesh, choice.settings.precision, bool(choice.remat)) == (mesh, precision, remat)
    assert choice.rule.pattern in choice.describe()[0]


@pytest.mark.parametrize(
    ("platform", "kind", "count", "slices", "name", "precision", "attention"),
    [
        ("tpu", "TPU v6 lite", 512, 2, "2 slices of v6e-256", "bfloat16", "kernel"),
        ("tpu", "TPU v5 lite", 8, 1, "v5e-8", "bfloat16", "kernel"),
        ("tpu", "TPU v5", 4, 1, "v5p-8", "bfloat16", "kernel"),
        ("tpu", "TPU v4", 4, 1, "tpu-4", "bfloat16", "blockwise"),
        ("gpu", "NVIDIA H100 80GB HBM3", 16, 2, "2 hosts of h100-8", "bfloat16", "kernel"),
        ("gpu", "NVIDIA A100-SXM4-80GB", 1, 1, "a100-1", "bfloat16", "kernel"),
        ("gpu", "NVIDIA L40S", 1, 1, "gpu-1", "float32", "blockwise"),
    ],
)
def test_devices_are_recognised(platform, kind, count, slices, name, precision, attention):
    devices = [
        SimpleNamespace(platform=platform, device_kind=kind, slice_index=index % slices)
        for index in range(count)
    ]
    choice = choose(detect(devices, slices), HardwareConfig())
    chosen = str(choice.accelerator), choice.settings.precision, choice.settings.attention
    assert chosen == (name, precision, attention)


def test_any_part_of_a_rule_can_be_overridden(libtpu):
    libtpu(0, 0, 53)
    dropped, kept = (option.name for option in compiler.ACROSS_SLICES[:2])
    choice = choice_for(
        "v6e-16",
        2,
        mesh="-1,4",
        precision="float32",
        remat_save="",
        compiler_options=f"{dropped}=default,--xla_own=3,xla_other=FALSE",
    )
    assert (choice.mesh, choice.settings.precision, choice.remat) == ((8, 4), "float32", None)
    assert choice.options == {kept: True, "xla_own": 3, "xla_other": False}


def test_options_go_only_to_the_versions_that_they_were_compiled_with(libtpu):
    libtpu(0, 1, 0)
    compiler.set_start_flags()
    choice = choice_for("v6e-8", 2)
    assert not choice.options and not os.environ["LIBTPU_INIT_ARGS"]
    assert f"{TRACER} is left out: it is for libtpu 0.0.42 to 0.0.53" in choice.describe()[-1]

    libtpu(0, 0, 42)
    for _ in range(2):
        compiler.set_start_flags()
    assert os.environ["LIBTPU_INIT_ARGS"] == f"--{TRACER}=false"
    assert f"{TRACER}=false: the tracer leaks" in choice_for("v6e-8", 2).describe()[-1]
    assert all(option.reason for rule in RULES for option in rule.options)


def test_a_users_start_flag_stays(libtpu, monkeypatch):
    libtpu(0, 0, 53)
    monkeypatch.setenv("LIBTPU_INIT_ARGS", f"--{TRACER}")
    compiler.set_start_flags()
    assert os.environ["LIBTPU_INIT_ARGS"] == f"--{TRACER}"
    assert choice_for("v6e-8", 2).describe()[-1].endswith(f"{TRACER}=true")


@pytest.mark.parametrize(
    ("name", "slices", "hardware", "message"),
    [
        ("v6-16", 1, {}, "Unknown accelerator 'v6-16'. Did you mean 'v6e-16'"),
        ("v6e-24", 1, {}, "The nearest: v6e-16 or v6e-32"),
        ("v6e-1024", 1, {}, "The nearest: v6e-256 with --slices 4"),
        ("h100-x", 1, {}, "The nearest: h100-1"),
        ("v6e-8", 0, {}, "--slices must be from 1 to 64"),
        ("v6e-8", 2, {"mesh": "1,16"}, "does not divide 2 slices of v6e-8.*nearest: .*2,8"),
        ("v6e-8", 1, {"mesh": "3,3"}, "The nearest: 4,2 or 2,4"),
        ("v6e-8", 1, {"compiler_options": "xla_a"}, "takes NAME=VALUE"),
        ("v6e-8", 1, {"compiler_options": f"{TRACER}=true"}, "set LIBTPU_INIT_ARGS"),
    ],
)
def test_a_mistake_gets_the_nearest_choices(name, slices, hardware, message):
    with pytest.raises(RecpodError, match=message):
        choice_for(name, slices, **hardware)


@given(st.sampled_from(NAMES), st.integers(2, 5000), st.integers(1, 300), st.integers(1, 2))
def test_a_batch_splits_or_each_size_that_is_offered_does(name, rows, length, parts):
    choice = choice_for(name, micro_batches=parts, pad_batch=False)
    offered = [rows * length]
    try:
        check_batch(rows, length, choice)
    except RecpodError as error:
        offered = str(error).split("batch_size=")[1].split(".")[0].split(" or ")
    unit = length * parts * choice.accelerator.total
    assert all(int(size) % unit == 0 and abs(int(size) - rows * length) < unit for size in offered)


def test_sparse_core_says_that_it_needs_a_newer_python(monkeypatch):
    monkeypatch.setattr("recpod.embedding.choice.sys", SimpleNamespace(version_info=(3, 11, 7)))
    with pytest.raises(RecpodError, match="needs Python 3.12 or newer"):
        find_backend(HardwareConfig(embedding="sparsecore"), find_accelerator("v6e-8"), "sgd")

"""Devices that are not here, and can only be compiled for. It loads without JAX."""

import importlib.util
import math
from typing import TYPE_CHECKING, Any

from recpod.errors import RecpodError
from recpod.hardware.accelerators import Accelerator, Chip

if TYPE_CHECKING:
    import jax


def compiling_environment(accelerator: Accelerator, logs: str) -> dict[str, str]:
    """The environment in which a process compiles, and opens no device or metadata server."""
    return {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(accelerator.total if accelerator.chip.name == "cpu" else 1),
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": "v6e-4",  # it does not limit what can be compiled for
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
        "TPU_LOG_DIR": logs,
    }


def missing_extra(platform: str) -> str | None:
    """The extra with this platform's compiler, unless that is installed."""
    modules = {"tpu": ["libtpu"], "gpu": ["jax_cuda12_plugin", "jax_cuda13_plugin"]}
    if platform not in modules or any(map(importlib.util.find_spec, modules[platform])):
        return None
    return "tpu" if platform == "tpu" else "cuda"


def check_compiler(accelerator: Accelerator) -> None:
    if extra := missing_extra(accelerator.chip.platform):
        raise RecpodError(
            f"Compiling for {accelerator.name} needs its compiler, which runs on any Linux "
            f"machine: pip install 'recpod[{extra}]'"
        )


def virtual_devices(accelerator: Accelerator) -> list["jax.Device"]:
    import jax
    from jax.experimental.topologies import get_topology_desc

    chip, devices, slices = accelerator
    if chip.platform == "cpu":
        return jax.devices()[:devices]
    if chip.platform == "gpu":
        shape = f"{slices}x1x{devices}"
        return get_topology_desc("gpus", "cuda", target_config=_card(chip), topology=shape).devices
    topology = chip.sizes[devices * chip.cores]
    options: dict[str, Any] = {}
    sides = tuple(map(int, topology.split("x")))
    if len(sides) == 2 and math.prod(sides) <= 8:  # all on one host
        options["chips_per_host_bounds"] = (*sides, 1)
    return get_topology_desc(f"{chip.name}:{topology}", "tpu", num_slices=slices, **options).devices


def _card(chip: Chip) -> str:
    """XLA's description of a GPU, as the text of its `GpuTargetConfigProto`."""
    assert chip.peaks
    capability, multiprocessors, shared_kib = chip.cuda
    major, minor = divmod(capability, 10)
    return f"""
        platform_name: "CUDA" device_description_str: "{chip.kind}"
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} }}
            core_count: {multiprocessors} fpus_per_core: 128 clock_rate_ghz: 1.7
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1536
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            shared_memory_per_block: 49152 shared_memory_per_core: {1024 * shared_kib}
            shared_memory_per_block_optin: {1024 * (shared_kib - 1)} l2_cache_size: {40 << 20}
            device_memory_size: {chip.memory} memory_bandwidth: {int(chip.peaks.memory)}
        }}"""

"""What the benchmarks share: each side in a process of its own, under the same conditions."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
RELEASE = "f9ebbbd"
AS_IN_PAPERS = {"every_row": True, "guests": False}
"""The `data.` settings by which every event of a known user is a target."""
KEEP_HEAP = (
    "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184:glibc.malloc.arena_max=1"
)
"""The allocator setting of the `recpod` command, given to both sides."""


def environment_for(device: str) -> dict[str, str]:
    """`device` is "cpu" or "cuda", which JAX and PyTorch both understand."""
    environment = {**os.environ, "GLIBC_TUNABLES": KEEP_HEAP, "JAX_PLATFORMS": device}
    if device == "cuda":
        first = environment.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        environment["CUDA_VISIBLE_DEVICES"] = first  # recpod would take every card
        environment["JAX_PLATFORMS"] = "cuda,cpu"
        environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the sides share the card
    return environment


def run_side(python: str, script: str, job: dict[str, Any]) -> dict[str, Any]:
    """Run a script that takes a job as JSON and ends with a line of JSON."""
    environment = environment_for("cpu")
    command = [python, str(HERE / script), json.dumps(job)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=7200)
    if done.returncode:
        sys.exit(f"{script} failed:\n{done.stderr}")
    result = json.loads(done.stdout.splitlines()[-1])
    print(f"{script}: {result}", file=sys.stderr)
    return result


def released_source() -> Path:
    """A folder for `PYTHONPATH` that has release 0.1.0. It is kept, with its compiled kernels."""
    folder = HERE.parent / ".venv-peers-release"
    if not folder.exists():
        archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=HERE.parent)
        folder.mkdir()
        subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
    return folder / "src"


def find_data(folder: str, pattern: str) -> Path:
    """`folder` may be the file itself."""
    files = sorted(Path(folder).rglob(pattern)) if Path(folder).is_dir() else [Path(folder)]
    if not files:
        sys.exit(f"{folder} holds no {pattern}. docs/benchmarks.md says where to get it.")
    return files[0]


def train_command(*arguments: Any) -> dict[str, Any]:
    """The metrics of `recpod train`, with its `wall` time and its `curve` of validation scores.

    Both count from the start of the process.
    """
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with tempfile.TemporaryDirectory() as run:
        command = [sys.executable, "-m", "recpod", "train", *arguments, "--out", run, "--json"]
        began, environment = time.time(), environment_for("cpu")
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=7200
        )
        wall = time.time() - began
        if done.returncode:
            sys.exit(done.stderr)
        metrics = json.loads(done.stdout)
        validated = f"{run}/selection" if "refit" in metrics else run
        events = EventAccumulator(f"{validated}/tensorboard").Reload()
        watched = "validation/" + ("auc" if "auc" in metrics["test"] else "ndcg_at_10")
        curve = [[point.wall_time - began, point.value] for point in events.Scalars(watched)]
    print(*arguments, f"{wall:.0f} s:", metrics["validation"], metrics["test"], file=sys.stderr)
    return metrics | {"wall": wall, "curve": curve}


def fastest(
    python: str, script: str, job: dict[str, Any], options: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    """The changes to the job with which a peer is fastest."""
    return max(options, key=lambda changes: run_side(python, script, job | changes)["rate"])


def time_steps(stepper: Any, steps: int, warmup: int) -> tuple[Any, dict[str, Any]]:
    """recpod's own step runner, input thread included. Returns the last state and the timing.

    A step is marked once its loss has reached the host, so the device has done it.
    """
    import jax

    from recpod.ops.cpu.calling import cores
    from recpod.training.runner import run_steps

    marks = []
    state = run_steps(
        stepper,
        stepper.init(),
        steps,
        lambda step, loss, targets: marks.append((time.perf_counter(), targets)),
    )
    seconds = marks[-1][0] - marks[warmup - 1][0]
    timing = {
        "rate": sum(targets for _, targets in marks[warmup:]) / seconds,
        "step_ms": 1000 * seconds / (steps - warmup),
        "threads": cores(),
        "version": f"recpod, jax {jax.__version__}",
    }
    return state, timing


def matrix_product_rate(precision: str) -> float:
    """Operations a second in a large product: the best of ten."""
    import jax

    size = 2048
    square, matrix = jax.jit(lambda x: x @ x), jax.numpy.ones((size, size), precision)
    seconds = []
    for _ in range(10):
        began = time.perf_counter()
        square(matrix).block_until_ready()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


def print_table(rows: Sequence[Sequence[Any]]) -> None:
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())

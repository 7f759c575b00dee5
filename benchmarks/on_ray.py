"""`prepare` and `recommend --all` without Ray, and on Ray nodes of one core each. It needs root."""

import argparse
import contextlib
import filecmp
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

import pyarrow.parquet

from harness import HERE, print_table
from prepare_inputs import write_events

sys.path.append(str(HERE.parent / "tests"))
from ray_nodes import RayNodes

ALONE = ["taskset", "-c", str(min(os.sched_getaffinity(0))), sys.executable, "-m", "recpod"]


def memory_of(processes: Sequence[int]) -> int:
    """Their memory without the pages of files, which the system can drop."""
    total = 0
    for process in processes:
        with contextlib.suppress(OSError):
            for line in Path(f"/proc/{process}/status").read_text().splitlines():
                total += (
                    1024 * int(line.split()[1]) if line.startswith(("RssAnon", "RssShmem")) else 0
                )
    return total


def run(arguments: list, out: Path, nodes: RayNodes | None, watches_memory: bool = False) -> dict:
    """The whole command's seconds, and the most memory that each machine had in use."""
    shutil.rmtree(out, ignore_errors=True)
    os.sync()
    arguments = [*map(str, arguments), "--out", str(out)]
    command = nodes.recpod(*arguments) if nodes else [*ALONE, *arguments]
    began, peaks = time.perf_counter(), [0] * (nodes.count if nodes else 1)
    with subprocess.Popen(command, env=nodes and nodes.environment, stdout=sys.stderr) as process:
        while watches_memory and process.poll() is None:
            machines = map(nodes.processes, range(nodes.count)) if nodes else [[process.pid]]
            for _ in range(5):
                machines = list(machines)
                peaks = list(map(max, peaks, map(memory_of, machines)))
                time.sleep(0.1)
    if process.returncode:
        sys.exit(f"{command} failed.")
    return {"seconds": time.perf_counter() - began, "peak_bytes": peaks}


def by_nodes(arguments: list, alone: Path, rounds: int, is_same: Callable[[Path], bool]) -> dict:
    """The clusters are running already, as a team's would be. The sides take turns."""
    spread, seconds = (
        alone.with_name("spread"),
        {"without Ray": [], "one node": [], "two nodes": []},
    )
    for _ in range(rounds):
        seconds["without Ray"].append(run(arguments, alone, None)["seconds"])
        for name, count in (("one node", 1), ("two nodes", 2)):
            with RayNodes(count, pinned=True) as nodes:
                seconds[name].append(run(arguments, spread, nodes)["seconds"])
            if not is_same(spread):
                sys.exit(f"On {name}, the result differs.")
    none, one, two = map(median, seconds.values())
    print_table([["", "seconds"], *([name, f"{median(s):.1f}"] for name, s in seconds.items())])
    return {"seconds": seconds, "two_nodes_over_one": one / two, "one_node_over_none": one / none}


def same_files(first: Path, second: Path) -> bool:
    return all(filecmp.cmp(file, second / file.name, shallow=False) for file in first.iterdir())


def prepare(folder: Path, arguments: argparse.Namespace) -> dict:
    log, alone = write_events(folder / "log.csv", arguments.events), folder / "alone"
    return by_nodes(["prepare", log], alone, arguments.rounds, lambda out: same_files(alone, out))


def recommend(folder: Path, arguments: argparse.Namespace) -> dict:
    log, model = write_events(folder / "log.csv", 10 * arguments.users), folder / "run"
    training = "--split", "last", "--epochs", "1", "--set", "train.validation_size=100"
    subprocess.run(
        [*ALONE[3:], "train", log, "--out", model, *training], check=True, stdout=sys.stderr
    )
    alone, read = folder / "alone.parquet", pyarrow.parquet.read_table
    command = ["recommend", model, "--all"]
    return by_nodes(command, alone, arguments.rounds, lambda out: read(out).equals(read(alone)))


def memory(folder: Path, arguments: argparse.Namespace) -> dict:
    log = write_events(folder / "log.csv", arguments.events, events_per_user=1)
    one = run(["prepare", log, "--memory", "8GB"], folder / "alone", None, watches_memory=True)
    with RayNodes(4, pinned=True) as nodes:
        four = run(["prepare", log], folder / "spread", nodes, watches_memory=True)
    manifests = [
        json.loads((folder / n / "prepared.json").read_text()) for n in ("alone", "spread")
    ]
    if not same_files(folder / "alone", folder / "spread"):
        sys.exit("On four nodes, the result differs.")
    ids = {name: manifests[0]["summary"][name] for name in ("users", "items")}
    shares = [peak / one["peak_bytes"][0] for peak in four["peak_bytes"]]
    return ids | {"one": one, "four": four, "shares": shares}


def main() -> None:
    parts = {"prepare": prepare, "recommend": recommend, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--events", type=int, default=50_000_000)
    parser.add_argument("--users", type=int, default=200_000, help="to recommend for")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", default="/var/tmp", help="on a disk with 20 GB free")
    arguments, results = parser.parse_args(), {}
    for part in arguments.parts:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            results[part] = parts[part](Path(folder), arguments)
    print(json.dumps(results))


if __name__ == "__main__":
    main()

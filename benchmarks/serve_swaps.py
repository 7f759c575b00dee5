"""Swaps under load, with a corrupt version and a dying Redis."""

import json
import re
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np

from serve_cases import ranking, scores_in
from serve_load import Http, encode, open_loop
from serve_servers import ask, free_port, pinned, started

SWAPS, CORRUPT, REDIS_DIES = 200, 50, 100


async def swaps(first: Path, second: Path, folder: Path) -> dict:
    """Odd versions are the first run, and even ones the second."""
    runs, port = (second, first), free_port()
    loads = [ranking(run, 16) for run in runs]
    requests, seen, memory, refused = (
        [encode("binary", "dlrm", r) for r in loads[0].requests],
        set(),
        [],
        [],
    )
    redis = pinned(
        ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""],
        stdout=subprocess.DEVNULL,
    )
    flags = "--model-control-mode", "explicit", "--load-model", "dlrm"
    flags += "--cache", "10%", "--ram", f"redis://127.0.0.1:{port}"

    def is_right(at: int, reply: bytes) -> bool:
        seen.add(version := int(json.loads(reply)["model_version"]))
        return np.abs(scores_in("binary", reply) - loads[version % 2].scores[at]).max() < 1e-5

    def swap_all() -> None:
        for swap in range(1, SWAPS + 1):
            target = shutil.copytree(
                runs[(swap + 1) % 2] / "bundle", folder / f"swaps/dlrm/{swap + 1}"
            )
            if swap == CORRUPT:
                (target / "dense.safetensors").write_bytes(b"torn")
            if swap == REDIS_DIES:
                redis.kill()
            if ask(server.http, "/v2/repository/models/dlrm/load", b"")[0] != 200:
                refused.append(swap)
            status = Path(f"/proc/{server.process}/status").read_text()
            memory.append(int(re.search(r"VmRSS:\s*(\d+)", status)[1]) / 1000)

    try:
        with started("recpod", {"dlrm": first}, 1, folder / "swaps", flags=flags) as server:
            sender, swapping = await Http().open(server.http), threading.Thread(target=swap_all)
            swapping.start()
            trial = await open_loop(sender, requests, 50, 3600, is_right, swapping.is_alive)
    finally:
        redis.kill()
    result = {
        "replies": len(trial.succeeded),
        "failed, wrong or mixed": int((~trial.succeeded).sum()),
        "slowest reply, ms": round(1000 * trial.latency.max()),
        "versions that answered": len(seen),
        "swaps refused": refused,
        "p99 ms": round(1000 * trial.p99, 1),
        "MB after swaps 20, 100 and 200": [round(memory[at - 1]) for at in (20, 100, SWAPS)],
    }
    print(f"Swaps: {result}")
    return result

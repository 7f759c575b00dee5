"""How soon `recommend` answers and `serve` is ready, against the first release."""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from statistics import median

from harness import find_data, print_table, released_source


def command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "recpod", *map(str, arguments)]


def recommend_seconds(run: Path, environment: dict[str, str]) -> float:
    began = time.perf_counter()
    subprocess.run(
        command("recommend", run, "--user", 5), env=environment, check=True, capture_output=True
    )
    return time.perf_counter() - began


def serve_seconds(run: Path, environment: dict[str, str]) -> float:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    began, serving = time.perf_counter(), command("serve", run, "--http-port", port)
    with subprocess.Popen(serving, env=environment, stderr=subprocess.DEVNULL) as server:
        while server.poll() is None:
            with contextlib.suppress(OSError):
                urllib.request.urlopen(f"http://127.0.0.1:{port}/v2/health/ready", timeout=60)
                seconds = time.perf_counter() - began
                server.terminate()
                return seconds
            time.sleep(0.02)
    sys.exit(f"{serving} failed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder that holds ml-1m.txt")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--run", type=Path, help="one that the release trained on that file")
    arguments, rows, ratios = parser.parse_args(), [["", "release", "today", "ratio"]], {}
    with tempfile.TemporaryDirectory() as folder:
        today = os.environ | {"JAX_PLATFORMS": "cpu", "XDG_CACHE_HOME": folder}
        sides = today | {"PYTHONPATH": str(released_source())}, today
        run = arguments.run or Path(folder, "run")
        if not arguments.run:
            log = find_data(arguments.data, "ml-1m.txt*")
            training = command("train", log, "--out", run, "--epochs", 1)
            subprocess.run(training, env=sides[0], check=True, stdout=sys.stderr)
        for name, seconds in {"recommend": recommend_seconds, "serve": serve_seconds}.items():
            _, *rounds = (
                [seconds(run, side) for side in sides] for _ in range(arguments.rounds + 1)
            )
            ratios[name] = median(new / old for old, new in rounds)
            medians = [f"{median(side):.2f} s" for side in zip(*rounds, strict=True)]
            rows.append([name, *medians, f"{ratios[name]:.2f}"])
    print_table(rows)
    print(json.dumps(ratios))


if __name__ == "__main__":
    main()

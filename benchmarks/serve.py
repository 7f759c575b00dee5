"""The server against KServe, MLServer and Triton, and under strain. See docs/benchmarks.md."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import uvloop

import recpod
from harness import HERE, find_data, released_source
from serve_limits import limits, made_up_files
from serve_overload import overload
from serve_rates import SERVERS, rates
from serve_servers import LOAD_CORE, SERVER_CORES, pinned
from serve_swaps import swaps
from serve_users import by_user, kills

PARTS = ("rates", "swaps", "overload", "limits", "index", "users", "kills")
LARGE = "synthetic:events,users=2000,items=1400000,length=3000"
SMALL_HSTU = "model.blocks=1", "model.max_length=50", "model.repeat_term=false"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder with sample.tsv, ml-1m.txt and online_retail.csv")
    parser.add_argument("--peers", required=True, help="the peers' environments, less their names")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=list(SERVERS))
    parser.add_argument(
        "--runs", type=Path, default=Path("runs/bench-serve"), help="kept for next time"
    )
    arguments = parser.parse_args()
    if not SERVER_CORES:
        sys.exit("This needs two cores, one of them for the load generator.")

    def trained(name: str, data: object, *flags: str, **environment: str) -> Path:
        run = (arguments.runs / name).absolute()
        if not (run / "metrics.json").exists():
            command = [sys.executable, "-m", "recpod", "train", str(data), "--out", run, *flags]
            subprocess.run(command, env=os.environ | environment, check=True, stdout=sys.stderr)
        return run

    parts, results, runs = arguments.parts, {}, {}
    if {"rates", "swaps", "overload", "limits"} & set(parts):
        criteo, movies = (find_data(arguments.data, n) for n in ("sample.tsv*", "ml-1m.txt*"))
        runs["dlrm"] = trained("dlrm", criteo)
        runs["hstu"] = trained("hstu", movies, "--epochs=1", "--set=model.tied=true")
    if "rates" in parts:
        released = trained("released", criteo, "--epochs=1", PYTHONPATH=str(released_source()))
    if {"users", "kills"} & set(parts):
        shop = trained("shop", find_data(arguments.data, "online_retail.csv*"))
    second = "swaps" in parts and trained("second", criteo, "--epochs=1", "--seed=1")
    with tempfile.TemporaryDirectory() as temporary:
        folder, peers = Path(temporary), str(Path(arguments.peers).absolute())
        if "index" in parts:
            flags = (f"--set={each}" for each in SMALL_HSTU)
            large = trained("large", LARGE, "--epochs=1", "--split=last", "--seen=exclude", *flags)
            command = [
                sys.executable,
                HERE / "serve_index.py",
                large,
                recpod.export(large, folder, "large", index=True, force=True),
            ]
            results["index"] = json.loads(pinned(command, stdout=subprocess.PIPE).communicate()[0])
            print(f"The index: {results['index']}")
        for thread in Path("/proc/self/task").iterdir():
            os.sched_setaffinity(int(thread.name), {LOAD_CORE})
        if "rates" in parts:
            results["rates"] = uvloop.run(rates(runs, released, folder, peers, arguments.servers))
        if "users" in parts:
            results["users"] = uvloop.run(by_user(shop, shop.with_name("users.sqlite"), folder))
        if "kills" in parts:
            results["kills"] = uvloop.run(kills(shop, folder))
        if "swaps" in parts:
            results["swaps"] = uvloop.run(swaps(runs["dlrm"], second, folder))
        if "overload" in parts:
            results["overload"] = uvloop.run(overload(runs, folder))
        if "limits" in parts:
            bags, events = made_up_files(folder)
            small = {
                "bags": trained("bags", bags, "--epochs=1"),
                "actions": trained("actions", events, "--epochs=1", "--action=liked=1"),
            }
            results["limits"] = limits(runs | small, folder)
    print(json.dumps(results))


if __name__ == "__main__":
    main()

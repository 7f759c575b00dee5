"""Tests, scores and rates on one NVIDIA GPU, in one JSON file. docs/benchmarks.md has the method.

The checks run together, since they are not timed. Then each timed part has the machine to itself.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import dlrm
import hstu
from harness import HERE, environment_for, find_data, print_table
from turns import PATIENCE_SECONDS, Launch, Timing, take_turns

Result = dict[str, Any]
AIM = 1.5
USUAL_SCORES = {
    "hstu_score": ("ml-1m.txt*", "ndcg@10", 0.1915),
    "dlrm_score": ("sample.tsv*", "auc", 0.7611),
}
"""The file, and the test score of `recpod train` on a CPU."""
CHECKS, CONTESTS = ("tests", *USUAL_SCORES), ("attention", "hstu", "dlrm")
PARTS = (*CHECKS, *CONTESTS)
PEER_OPTIONS = [
    {"precision": precision, "compile": mode}
    for precision in ("bfloat16", "float32")
    for mode in (None, "default", "max-autotune-no-cudagraphs")
]
"""On a GPU, each runs as one CUDA graph."""
CARD = "import sys, jax; print(jax.devices(sys.argv[1])[0].device_kind)"
"""It names the platform, since JAX takes the CPU without a word where it sees no card."""


class Sizes(NamedTuple):
    rounds: int
    warmup: int
    steps: dict[str, int]  # in a round
    tables: list[int]
    attention: list[tuple[int, int, int, int]]  # rows, length, heads and width
    train_flags: list[str]
    test_workers: int
    peer_options: list[Result]


FULL = Sizes(
    rounds=5,
    warmup=20,
    steps={"hstu": 400, "dlrm": 1000},
    tables=dlrm.TABLES,
    attention=[(69, 200, 1, 50), (8, 2048, 4, 64), (2, 8192, 4, 128)],
    train_flags=[],
    test_workers=4,
    peer_options=PEER_OPTIONS,
)
REHEARSAL = Sizes(
    rounds=2,
    warmup=1,
    steps={"hstu": 2, "dlrm": 2},
    tables=[min(rows, 1000) for rows in dlrm.TABLES],
    attention=[(1, 130, 1, 16)],
    train_flags=["--epochs", "1"],
    test_workers=0,
    peer_options=[
        {"precision": "bfloat16", "compile": None},
        {"precision": "float32", "compile": "default"},
    ],
)


class Benchmark:
    def __init__(self, data: str, peer_python: str, rehearse: bool, folder: Path) -> None:
        self._data, self._peer_python, self._folder = data, peer_python, folder
        self._device, self._sizes = ("cpu", REHEARSAL) if rehearse else ("cuda", FULL)

    def card(self) -> str:
        done = self._python("-c", CARD, self._device)
        if done.returncode:
            sys.exit(f"{done.stderr}\nJAX cannot use a GPU. --rehearse runs without one.")
        return done.stdout.strip()

    def run(self, part: str) -> Result:
        """A failure is a result too."""
        try:
            if part in CONTESTS:
                return self._contest(part)
            return self._tests() if part == "tests" else self._score(part)
        except (Exception, SystemExit) as error:
            return {"ok": False, "errors": {part: f"{type(error).__name__}: {error}"}}

    def _contest(self, part: str) -> Result:
        launches = self._attention_sides() if part == "attention" else self._training_sides(part)
        timings, errors = take_turns(launches, self._sizes.rounds)
        result = attention_result(timings) if part == "attention" else training_result(timings)
        return result | {"ok": not errors, "errors": errors}

    def _python(self, *arguments: Any) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=HERE.parent,
            env=environment_for(self._device),
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )

    def _tests(self) -> Result:
        workers = str(self._sizes.test_workers)
        done = self._python("-m", "pytest", "-m", "gpu", "-q", "--tb=short", "-n", workers)
        lines = (done.stdout or done.stderr).strip().splitlines()
        if done.returncode:
            return {"ok": False, "errors": {"pytest": "\n".join(lines)}}
        return {"ok": True, "summary": lines[-1]}

    def _score(self, part: str) -> Result:
        """It passes if the CPU's score is within this run's 95% interval."""
        pattern, metric, usual = USUAL_SCORES[part]
        data, flags = find_data(self._data, pattern).resolve(), self._sizes.train_flags
        run = self._folder / part
        done = self._python("-m", "recpod", "train", data, "--out", run, "--json", *flags)
        if done.returncode:
            return {"ok": False, "errors": {"train": done.stderr[-3000:]}}
        metrics = json.loads(done.stdout)
        score, (low, high) = metrics["test"][metric], metrics["intervals"]["test"][metric]
        return {
            "ok": self._sizes is REHEARSAL or low <= usual <= high,
            "summary": f"test {metric} {score:.4f} [{low:.4f}, {high:.4f}], on a CPU {usual}",
            "metrics": metrics,
        }

    def _attention_sides(self) -> dict[str, Launch]:
        return {
            " x ".join(map(str, shape)) + ", time bias" * timed: Launch(
                sys.executable,
                "gpu_attention.py",
                {"shape": shape, "timed": timed, "device": self._device},
            )
            for shape in self._sizes.attention
            for timed in (False, True)
        }

    def _training_sides(self, model: str) -> dict[str, Launch]:
        sizes, path = self._sizes, self._folder / f"{model}.npz"
        steps = sizes.steps[model]
        if model == "hstu":
            job = hstu.write_job(self._data, path)
            all_steps = sizes.warmup + sizes.rounds * steps
            job["epochs"] = math.ceil(all_steps * job["batch_size"] / job["targets"])
        else:
            job = dlrm.write_job(path, sizes.tables, steps)
        job |= {"model": model, "steps": steps, "warmup": sizes.warmup, "device": self._device}
        sides = {"recpod": Launch(sys.executable, "gpu_steps.py", job)}
        for options in sizes.peer_options:
            name = f"PyTorch, {options['precision']}, compile={options['compile']}"
            sides[name] = Launch(self._peer_python, f"peers/torch_{model}.py", job | options)
        return sides


def attention_result(sides: dict[str, Timing]) -> Result:
    shapes, rows = {}, [["rows x length x heads x width", "way", "ms", "MB"]]
    for name, (rounds, memory) in sides.items():
        times = {way: median(each[way] for each in rounds) for way in memory}
        shapes[name] = {"ms": times, "bytes": memory, "rounds": rounds}
        rows += [[name, way, f"{times[way]:.3f}", f"{memory[way] / 1e6:.0f}"] for way in memory]
    print_table(rows)
    return {"shapes": shapes}


def training_result(sides: dict[str, Timing]) -> Result:
    """The baseline is the fastest of PyTorch's sides."""
    figures, rows = {}, [["", "examples/s", "ms a step", "last loss", "validation NDCG@10"]]
    for name, (rounds, last) in sides.items():
        rate, step = (median(each[key] for each in rounds) for key in ("rate", "step_ms"))
        figures[name] = last | {"rate": rate, "step_ms": step}
        figures[name]["rates"] = [each["rate"] for each in rounds]
        score = f"{last['ndcg@10']:.4f}" if "ndcg@10" in last else ""
        rows.append([name, f"{rate:,.0f}", f"{step:.3f}", f"{last['loss']:.3f}", score])
    print_table(rows)
    peers = [name for name in figures if name != "recpod"]
    if not peers or "recpod" not in figures:
        return {"sides": figures}
    best = max(peers, key=lambda name: figures[name]["rate"])
    ratio = figures["recpod"]["rate"] / figures[best]["rate"]
    summary = f"{ratio:.2f} times the rate of {best}. The aim is {AIM}"
    return {"summary": summary, "ratio": ratio, "baseline": best, "sides": figures}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder that holds ml-1m.txt and Criteo's sample.tsv")
    parser.add_argument("--peer-python", default=sys.executable, help="one that has PyTorch")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at tiny sizes")
    arguments = parser.parse_args()
    results: dict[str, Result] = {}

    def record(part: str, result: Result) -> None:
        """The file is written each time, so that a run that is cut short leaves what it had."""
        results[part] = result
        arguments.out.write_text(json.dumps({"card": card, "parts": results}, indent=1))
        for name, error in result.get("errors", {}).items():
            print(f"{name}: {error}", file=sys.stderr)
        print(f"{part}: {'ok' if result['ok'] else 'FAILED'}. {result.get('summary', '')}")

    with tempfile.TemporaryDirectory() as folder:
        rehearse = arguments.rehearse
        benchmark = Benchmark(arguments.data, arguments.peer_python, rehearse, Path(folder))
        card = benchmark.card()
        print(f"On one {card}")
        checks = [part for part in CHECKS if part in arguments.parts]
        with ThreadPoolExecutor(1 if rehearse else len(CHECKS)) as pool:
            for part, result in zip(checks, pool.map(benchmark.run, checks), strict=True):
                record(part, result)
        for part in CONTESTS:
            if part in arguments.parts:
                record(part, benchmark.run(part))
    print(f"{arguments.out} has every figure.")
    sys.exit(not all(result["ok"] for result in results.values()))


if __name__ == "__main__":
    main()

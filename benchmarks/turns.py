"""Sides that stay loaded, each in a process of its own, and are timed one at a time.

A side gets its job as JSON, and then answers each line of its input with a line of JSON. This
imports neither JAX nor PyTorch, so both kinds of side use it.
"""

import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

from harness import HERE, environment_for

PATIENCE_SECONDS = 900


class Launch(NamedTuple):
    python: str
    script: str
    job: dict[str, Any]


class Timing(NamedTuple):
    """A side's answers to `round`, and to `finish`."""

    rounds: list[dict[str, Any]]
    last: dict[str, Any]


class SideError(Exception):
    """A side ended, or did not answer in time."""


class Side:
    """It starts to load and compile at once, so several can do that together."""

    def __init__(self, python: str, script: str, job: dict[str, Any]) -> None:
        environment = environment_for(job["device"])
        environment["PYTHONPATH"] = os.pathsep.join(
            filter(None, [str(HERE), environment.get("PYTHONPATH")])
        )
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [python, str(HERE / script), json.dumps(job)],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            bufsize=0,
        )

    def ask(self, request: str) -> dict[str, Any]:
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(f"{request}\n".encode())
        if not select.select([self._process.stdout], [], [], PATIENCE_SECONDS)[0]:
            self.close()
            raise SideError(f"No answer to {request!r} came in {PATIENCE_SECONDS} seconds.")
        if line := self._process.stdout.readline():
            return json.loads(line)
        self._errors.seek(0)
        raise SideError(f"Exit status {self._process.wait()}: {self._errors.read()[-3000:]}")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def take_turns(launches: dict[str, Launch], count: int) -> tuple[dict[str, Timing], dict[str, str]]:
    """The timings of the sides that lasted `count` rounds, and the errors of the others."""
    sides, errors = dict[str, Side](), dict[str, str]()

    def ask_each(request: str) -> dict[str, dict[str, Any]]:
        answers = {}
        for name, side in sides.items():
            try:
                if name not in errors:
                    answers[name] = side.ask(request)
            except SideError as error:
                errors[name] = str(error)
        return answers

    with contextlib.ExitStack() as held:
        for name, launch in launches.items():
            sides[name] = held.enter_context(contextlib.closing(Side(*launch)))
        ask_each("ready")
        rounds = [ask_each("round") for _ in range(count)]
        lasts = ask_each("finish")
    timings = {name: Timing([each[name] for each in rounds], last) for name, last in lasts.items()}
    return timings, errors


def answer(load: Callable[[dict[str, Any]], Any]) -> None:
    """A side's main loop. A request names a method of what `load(job)` returns, or is `ready`."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints is no answer
    side = load(json.loads(sys.argv[1]))
    for request in map(str.strip, sys.stdin):
        result = {} if request == "ready" else getattr(side, request)()
        print(json.dumps(result), file=answers, flush=True)

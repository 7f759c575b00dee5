"""Follows a guide as its reader would, in an empty folder with a copy of `examples/`.

- In a `console` block, a line that starts with `$ ` is a command, and its output follows. A line
  `...` stands for output that is left out.
- A command must succeed, unless the output shown has a line that starts with `error:`.
- A command that ends with `&` is a server. It gets a free port, and `kill %1` stops it.
- A block that starts with a comment such as `# total.py` is written to that file.
- An `sh` block cannot run here, because it installs something or needs other machines.

Set RECPOD_GUIDES_BIN to another environment's `bin` folder to use the recpod that it holds.
"""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from services import eventually, free_port

ROOT = Path(__file__).parents[1]
GUIDES = ROOT / "docs/guides"
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
FILE_NAME = re.compile(r"(?:#|//) (\w+\.\w+)\n")
STEP = re.compile(r"^\$ ((?:'[^']*'|\\\n|[^'\n])*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
"""A command, which goes on after a backslash or inside single quotes, and its output."""

SIMPLE_METHODS = "again|als|ease|itemknn|markov|most_frequent|popularity|trending"
MAY_DIFFER = (
    r"(?<![\w/])(?<![Vv]ersion )(?<!version\":\")[-+]?\d(?:[\d,.:TZ-]|e[-+])*",  # but no version
    r'(?<="title":")[^"]*',
    r'(?<=^"#",#"#",#").*|(?<=^# # # ).*',  # the title in a row of ranked items
    r"(?:better|worse)(?= than th)|(?:is unlikely to|may)(?= be chance)",
    rf"(?<=\()(?:{SIMPLE_METHODS})(?=\))|^(?:{SIMPLE_METHODS})(?= #)",
)
"""What depends on the processor or on the size of the data. Each is replaced by `#` in turn."""


@dataclass(frozen=True)
class File:
    name: str
    text: str


@dataclass(frozen=True)
class Command:
    line: str
    shown: str


def steps_of(page):
    for language, text in BLOCK.findall(page):
        if language == "console":
            assert text.startswith("$ "), f"This block does not start with a command:\n{text}"
            yield from (Command(*step) for step in STEP.findall(text))
        elif language != "sh":
            name = FILE_NAME.match(text)
            assert name, f"This block names no file, so nothing would test it:\n{text}"
            yield File(name[1], text)


def wording(text):
    """The lines of `text`, without what may differ."""
    lines = [" ".join(line.split()) for line in text.splitlines() if line.strip()]
    for pattern in MAY_DIFFER:
        lines = [re.sub(pattern, "#", line) for line in lines]
    return lines


def missing_lines(shown, output):
    """Order is not compared, because hosts print side by side."""
    printed = set(wording(output))
    return [line for line in wording(shown) if line != "..." and line not in printed]


class Terminal(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.port, self.server = folder, None, None
        programs = os.environ.get("RECPOD_GUIDES_BIN") or Path(sys.executable).parent
        self.variables = {  # curl would ask a proxy even for localhost
            name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")
        }
        self.variables["PATH"] = f"{Path(programs).absolute()}{os.pathsep}{os.environ['PATH']}"
        shutil.copytree(ROOT / "examples", folder / "examples")

    def run(self, line):
        """Returns the exit status and all that was printed."""
        if assignment := re.fullmatch(r"export (\w+)=(\S+)", line):
            self.variables[assignment[1]] = assignment[2]
            return 0, ""
        if line == "kill %1":
            self.server.terminate()
            return self.server.wait(60), ""
        if line.endswith(" &"):
            return self._serve(line.removesuffix(" &"))
        process = self._start(line.replace(":8000", f":{self.port}"), subprocess.PIPE)
        output, _ = process.communicate(timeout=300)
        return process.returncode, output

    def _serve(self, line):
        self.port, log = free_port(), self.folder / "server.log"
        with log.open("w") as file:
            self.server = self._start(f"exec {line} --http-port {self.port}", file)
        ready = f"curl -sf localhost:{self.port}/v2/health/ready"
        eventually(lambda: self.server.poll() is not None or self.run(ready)[0] == 0, 120)
        return self.server.poll() or 0, log.read_text()

    def _start(self, line, output):
        process = subprocess.Popen(
            ["bash", "-o", "pipefail", "-c", line],
            cwd=self.folder,
            env=self.variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.callback(end, process)
        return process


def end(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def follow(page, folder):
    """Returns each command with what it printed."""
    transcript = []
    with Terminal(folder) as terminal:
        for step in steps_of(page):
            if isinstance(step, File):
                (folder / step.name).write_text(step.text)
                continue
            status, output = terminal.run(step.line)
            happened = f"$ {step.line}\n{output}"
            is_refusal = re.search(r"^error:", step.shown, re.MULTILINE)
            assert status == (2 if is_refusal else 0), f"Exit status {status} from\n{happened}"
            missing = missing_lines(step.shown, output)
            assert not missing, f"The guide shows {missing}, which is not in\n{happened}"
            transcript.append((step.line, output))
    return transcript

"""No engine is needed: the container files are linted, and their steps are run in a folder."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from clients import metric, send
from pythons import find_python
from services import eventually, free_port

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
SERVICES = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
# How to reach the package index, and what keeps libraries from a metadata server.
INHERITED = r"(PIP|UV|SSL|TPU)_.*|(?i:.*_proxy)|REQUESTS_CA_BUNDLE|JAX_PLATFORMS|NO_GCE_CHECK"


def instructions(target=None):
    """Those of a stage, by default the last, after those of the stages that it is built on."""
    text = re.sub(r"(?m)^\s*#.*\n|\\\n", "", (ROOT / "Dockerfile").read_text())
    stages = {}
    for word, rest in (line.split(maxsplit=1) for line in text.splitlines() if line):
        if word == "FROM":
            base, _, name = rest.split()
            steps = stages[name] = [*stages.get(base, ())]
        steps.append((word, rest))
    return stages[target] if target else steps


class Image:
    """The image's folders lie under `root`, and its Python is one of this machine."""

    def __init__(self, root, target=None, **arguments):
        self.root, self.folder, self.given = root, root, arguments
        self.entrypoint, self.command, self.arguments = [], [], {}
        self.variables = {
            name: value for name, value in os.environ.items() if re.fullmatch(INHERITED, name)
        }
        for name in ("bin", "tmp"):
            (root / name).mkdir()
        self.variables["PATH"] = f"{root / 'bin'}:{os.defpath}"
        for word, rest in instructions(target):
            self._follow(word, re.sub(r"(?<![\w/.])(?=/(opt|tmp|work)\b)", str(root), rest))

    def _follow(self, word, rest):
        match word:
            case "FROM":
                self.arguments = {}
                if version := re.match(r"python:([\d.]+)", rest):
                    (self.root / "bin/python").symlink_to(find_python(version[1]))
            case "ARG":
                self.arguments |= {
                    name: self.given.get(name, value) for name, value in self._pairs(rest)
                }
            case "ENV":
                self.variables |= self._pairs(rest)
            case "WORKDIR":
                self.folder = Path(rest)
                self.folder.mkdir(parents=True, exist_ok=True)
            case "COPY":
                *sources, to = rest.split()
                for source in sources:
                    self._copy(source, self.folder / to)
            case "RUN":
                self.run("sh", "-c", rest, **self.arguments)
            case "ENTRYPOINT":
                self.entrypoint = json.loads(rest)
            case "CMD":
                self.command = json.loads(rest)
            case _:
                assert word in ("EXPOSE", "VOLUME"), f"{word} is not followed here"

    def _pairs(self, text):
        text = re.sub(r"\$(\w+)", lambda name: self.variables[name[1]], text)
        return [pair.split("=", 1) for pair in shlex.split(text)]

    @staticmethod
    def _copy(source, to):
        assert f"!{source}" in (ROOT / ".dockerignore").read_text().splitlines()
        if (ROOT / source).is_dir():
            shutil.copytree(ROOT / source, to, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / source, to)

    def run(self, *command, **variables):
        return run(*command, cwd=self.folder, env=self.variables | variables)


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def installed(program):
    return shutil.which(program) or pytest.skip(f"{program} is not installed")


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """For a CPU. Downloading again, and compiling modules, would be most of the install."""
    return Image(tmp_path_factory.mktemp("image"), UV_COMPILE_BYTECODE="0", UV_NO_CACHE="0")


def test_the_dockerfile_passes_a_linter_that_can_fail(tmp_path):
    lint = installed("dockerfile-utils"), "lint"
    assert run(*lint, "Dockerfile", cwd=ROOT) == ""
    (tmp_path / "Dockerfile").write_text((ROOT / "Dockerfile").read_text() + "EXPOSE http\n")
    assert subprocess.run([*lint, "Dockerfile"], cwd=tmp_path, capture_output=True).returncode


def test_compose_accepts_its_file_and_publishes_only_the_server_on_loopback():
    config = run(installed("docker-compose"), "config", "--format", "json", cwd=ROOT)
    published = {
        (name, port["host_ip"])
        for name, service in json.loads(config)["services"].items()
        for port in service.get("ports", ())
    }
    assert published == {("server", "127.0.0.1")}


def test_the_default_command_trains_dlrm_into_the_volume(image):
    image.run("uv", "pip", "check")
    image.run(*image.entrypoint, *image.command)
    out = Path(dict(instructions())["VOLUME"], "runs/dlrm").relative_to("/")
    metrics = json.loads((image.root / out / "metrics.json").read_text())
    assert metrics["test"]["auc"] > metrics["baselines"]["base_rate"]["auc"] + 0.1


def test_the_compose_services_answer_a_request_through_redis(image, redis):
    moved = {port: str(free_port()) for port in ("8000", "8001", "8002")}
    moved |= {"0.0.0.0": "127.0.0.1", "redis://redis:6379": redis.url, "6379": str(redis.port)}
    moved["$$"] = "$"

    def here(*words):
        pattern = "|".join(map(re.escape, moved))
        return [re.sub(pattern, lambda found: moved[found[0]], word) for word in words]

    def command(name):
        return here(*SERVICES[name]["entrypoint"], *SERVICES[name]["command"])

    def healthy(name):
        check = here(*SERVICES[name]["healthcheck"]["test"][1:])
        check[0] = shutil.which(check[0], path=image.variables["PATH"]) or installed(check[0])
        return subprocess.run(check, capture_output=True, timeout=30).returncode == 0

    for _ in range(2):
        image.run(*command("train"))
    assert [path.name for path in image.folder.glob("models/clicks/[0-9]*")] == ["1"]
    assert healthy("redis") and not healthy("server")

    given = SERVICES["server"]["environment"].items()
    variables = image.variables | {name: here(value)[0] for name, value in given if value}
    server = SimpleNamespace(url=f"http://127.0.0.1:{moved['8000']}")
    with contextlib.ExitStack() as stack:
        process = subprocess.Popen(command("server"), cwd=image.folder, env=variables)
        stack.enter_context(process)
        stack.callback(process.kill)
        eventually(lambda: process.poll() is not None or healthy("server"), 120)
        manual = (ROOT / "docs/docker.md").read_text()
        path, body = re.search(r"curl localhost:8000(\S+) -d '([^']+)'", manual).groups()
        status, reply = send(server, path, json.loads(body))
        assert status == 200 and 0 < reply["probabilities"][0] < 1
        assert redis.client.dbsize() > 0
        assert metric(server, "recpod_store_tier_keys", tier="ram", outcome="hit") > 0
        assert send(server, "/v2/repository/models/clicks/unload", {})[0] == 401
        process.terminate()
        assert process.wait(60) == 0

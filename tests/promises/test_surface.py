"""What a program may rely on. `surface.txt` only ever gains words.

After adding to the API, a command, a setting or a route, run this file to write it again.
"""

import dataclasses
import inspect
from pathlib import Path

import typer

import recpod
from recpod import api, plugins, pod, store
from recpod.cli.commands import app
from recpod.hardware.remat import Remat
from recpod.hardware.settings import HardwareConfig
from recpod.inference.routes import Rules
from recpod.io.settings import DataConfig, ItemsConfig
from recpod.layers import jax as jax_layers
from recpod.models.registry import MODELS
from recpod.results import Result
from recpod.serving.protocols.http import app as http
from recpod.serving.server import Server
from recpod.tasks.actions.ranker import ActionRanker
from recpod.tasks.next_item.recommender import Recommender
from recpod.tasks.rows.ranker import Ranker
from recpod.training.settings import TrainConfig
from recpod.workflows.presets import PRESETS

FILE = Path(__file__).with_name("surface.txt")
PAGE = Path(__file__).parents[2] / "docs/reference/python.md"
METHODS = {
    Recommender: "recommend recommend_all similar similar_all update_items dense_inputs",
    ActionRanker: "rank dense_inputs",
    Ranker: "predict dense_inputs",
    Server: "wait stop",
    Result: "to_pandas to_arrow",
    Remat: "__init__ wrap actions",
    plugins.Encoder: "mix",
    plugins.ActionEncoder: "mix",
    plugins.FittedModel: "fit score",
    plugins.Dropout: "at",
    pod.Pod: "run train setup sync logs check status holders kill",
    store.Store: "from_hps add table names remove close apply follow",
    store.Table: "lookup pooled prefetch upsert delete info counters close",
}
LAYERS = "Init", "Shutdown", "LookupLayer", "SparseLookupLayer", "DeviceCache"


def arguments(function):
    """`2:name` can be given third, and `name!` must be given."""
    if isinstance(function, type) and issubclass(function, Exception):
        return []
    words = []
    for at, own in enumerate(inspect.signature(function).parameters.values()):
        named = own.kind in (own.POSITIONAL_OR_KEYWORD, own.KEYWORD_ONLY)
        place = f"{at}:" * (own.kind == own.POSITIONAL_OR_KEYWORD)
        words += [place + own.name + "!" * (own.default is own.empty)] * named
        words += list(Rules.__annotations__) if own.name == "rules" and not named else []
    return words


def commands(name, command):
    yield name, [flag for parameter in command.params for flag in parameter.opts]
    for word, own in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {word}", own)


def surface():
    found = {"columns": api.Columns.__annotations__, "presets": PRESETS}
    modules = {module: module.__all__ for module in (recpod, plugins, pod, store)}
    for module, names in (modules | {jax_layers: LAYERS}).items():
        found |= {f"{module.__name__}.{n}": arguments(getattr(module, n)) for n in names}
    for kind, names in METHODS.items():
        found |= {f"{kind.__name__}.{n}": arguments(getattr(kind, n)) for n in names.split()}
    configs = {"data": DataConfig, "items": ItemsConfig, "train": TrainConfig}
    configs |= {"hardware": HardwareConfig} | {f"model {n}": e.config for n, e in MODELS.items()}
    found |= {f"--set {n}": [f.name for f in dataclasses.fields(c)] for n, c in configs.items()}
    found |= {f"{method} {pattern.pattern}": [] for pattern, method, *_ in http._ROUTES}
    return {
        n: list(own)
        for n, own in (found | dict(commands("$", typer.main.get_command(app)))).items()
    }


def recorded():
    lines = (line.partition(" =") for line in FILE.read_text().splitlines())
    return {name: words.split() for name, _, words in lines}


def lost(before, now):
    gone = [name for name in before if name not in now]
    for name in before.keys() & now.keys():
        gone += [f"{name}: {word}" for word in before[name] if word not in now[name]]
        gone += [f"{name}: {w}" for w in now[name] if w.endswith("!") and w not in before[name]]
    return gone


def test_nothing_that_was_promised_is_gone_or_has_become_required():
    assert lost(recorded(), surface()) == []
    assert lost({"f": ["0:a"], "g": []}, {"f": ["0:b!"]}) == ["g", "f: 0:a", "f: 0:b!"]


def test_all_that_is_public_is_recorded_and_documented():
    assert surface() == recorded()
    page = PAGE.read_text()
    names = [f"recpod.{name}" for name in recpod.__all__]
    names += [*plugins.__all__, *pod.__all__, *store.__all__]
    for kind, methods in METHODS.items():
        names += [f"{kind.__name__}.{name}".removesuffix(".__init__") for name in methods.split()]
    assert [name for name in names if f"# `{name}`\n" not in page] == []


if __name__ == "__main__":
    assert not lost(recorded(), surface()), lost(recorded(), surface())
    FILE.write_text("".join(" ".join([n, "=", *own]) + "\n" for n, own in surface().items()))

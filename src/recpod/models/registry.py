"""Every model and loss by name: recpod's own, and those that users plug in."""

import functools
import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Any, Literal

from recpod.errors import RecpodError, quote, suggest
from recpod.models.base import RankingModel
from recpod.models.counting.popularity import Popularity, PopularityConfig
from recpod.models.sequence.bert4rec import BERT4Rec, BERT4RecConfig
from recpod.models.sequence.encoder import Encoder, EncoderConfig
from recpod.models.sequence.hstu import HSTU, HSTUConfig
from recpod.models.sequence.hstu_rank import HSTURank, HSTURankConfig
from recpod.models.sequence.mamba4rec import Mamba4Rec, Mamba4RecConfig
from recpod.models.sequence.sasrec import SASRec, SASRecConfig
from recpod.models.tabular.dcnv2 import DCNv2, DCNv2Config
from recpod.models.tabular.dlrm import DLRM, DLRMConfig

PLUGINS = "RECPOD_PLUGINS"
"""The variable that lists the files or modules to import. A run or a bundle holds only a name, so
opening one never runs code that it chose."""

Loss = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Entry:
    """`create(config, *sizes, rngs)`. The sizes count the actions, or rows' numbers and tables."""

    reads: Literal["events", "actions", "rows"]
    config: type
    create: Callable[..., Any]


MODELS = {
    "hstu": Entry("events", HSTUConfig, HSTU),
    "sasrec": Entry("events", SASRecConfig, SASRec),
    "bert4rec": Entry("events", BERT4RecConfig, BERT4Rec),
    "mamba4rec": Entry("events", Mamba4RecConfig, Mamba4Rec),
    "hstu-rank": Entry("actions", HSTURankConfig, HSTURank),
    "popularity": Entry("events", PopularityConfig, lambda config, rngs: Popularity()),
    "dlrm": Entry("rows", DLRMConfig, DLRM),
    "dcnv2": Entry("rows", DCNv2Config, DCNv2),
}
_own_models: dict[str, Entry] = {}
_own_losses: dict[str, Loss] = {}


def register_model(name: str, model: type, config: type = EncoderConfig) -> None:
    """Make a subclass of `Encoder` or of `RankingModel` known as `--model name`.

    `config` is the frozen dataclass of its `model.` settings: for an encoder, `EncoderConfig` or a
    subclass, and for a ranking model, one with a `width`.
    """
    _check_name(name)
    if name in MODELS:
        raise RecpodError(f"{name} is one of recpod's own models. Choose another name.")
    if not (isinstance(model, type) and issubclass(model, Encoder | RankingModel)):
        raise RecpodError(f"{name} must be a subclass of Encoder or of RankingModel.")
    if inspect.isabstract(model):
        raise RecpodError(f"{name} lacks the method {min(model.__abstractmethods__)}.")
    encodes, valid = issubclass(model, Encoder), isinstance(config, type) and is_dataclass(config)
    if not valid or not hasattr(config, "width") or issubclass(config, EncoderConfig) != encodes:
        wanted = "EncoderConfig or a subclass" if encodes else "a dataclass with a default width"
        raise RecpodError(f"The config of {name} must be {wanted}.")
    _own_models[name] = Entry("events" if encodes else "rows", config, model)


def register_loss(name: str, loss: Loss) -> None:
    """Make a function known as `train.criterion=name`. It returns one loss for each target.

    For a sequence model it takes the targets' logits `[...]` and their rivals' `[..., n]`, with
    -inf for one that does not compete. For a ranking model it takes logits and labels.
    """
    _check_name(name)
    if not callable(loss):
        raise RecpodError(f"The loss {name} must be a function.")
    _own_losses[name] = loss


def find_model(name: str) -> Entry:
    return MODELS.get(name) or _find("model", name, _own_models, MODELS)


def find_loss(name: str | None) -> Loss | None:
    return None if name is None else _find("loss", name, _own_losses, {})


def _find(kind: str, name: str, own: dict[str, Any], others: dict[str, Any]) -> Any:
    for plugin in () if name in own else os.environ.get(PLUGINS, "").split(os.pathsep):
        if plugin:
            _import(plugin)
    if name not in own:
        known = f"{suggest(name, others | own)} " if others or own else ""
        raise RecpodError(
            f"Unknown {kind} {quote(name)}. {known}For one of your own, set {PLUGINS} to the file "
            "that registers it."
        )
    return own[name]


@functools.cache
def _import(plugin: str) -> None:
    name = f"recpod_plugin_{Path(plugin).stem}"
    try:
        if spec := plugin.endswith(".py") and importlib.util.spec_from_file_location(name, plugin):
            assert spec.loader
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
        else:
            importlib.import_module(plugin)
    except (OSError, ImportError, SyntaxError) as error:
        raise RecpodError(f"Cannot import {quote(plugin)}, of {PLUGINS}: {error}") from error


def _check_name(name: str) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][\w-]*", name)):
        raise RecpodError(f"A name has letters, digits, - and _, unlike {quote(name)}.")

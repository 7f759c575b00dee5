"""Every model and loss by name: recpod's own, and those that users plug in.

A run or a bundle holds only a name, so opening one never runs code that it chose. A plugin's code
comes from an installed package's entry point, or from the files that `RECPOD_PLUGINS` lists.
"""

import functools
import importlib
import importlib.metadata
import importlib.util
import logging
import os
import sys
from collections.abc import Callable, Collection
from pathlib import Path

import jax

from recpod.errors import RecpodError, quote, suggest
from recpod.models.base import ModelConfig
from recpod.models.counting.again import Again, MostFrequent
from recpod.models.counting.als import ALS, ALSConfig
from recpod.models.counting.ease import EASE, EASEConfig
from recpod.models.counting.fading import FadingConfig, TrendingConfig
from recpod.models.counting.itemknn import ItemKNN, ItemKNNConfig
from recpod.models.counting.markov import Markov
from recpod.models.counting.popularity import Popularity
from recpod.models.counting.trending import Trending
from recpod.models.reranker import Reranker, RerankerConfig
from recpod.models.sequence.bert4rec import BERT4Rec, BERT4RecConfig
from recpod.models.sequence.hstu import HSTU, HSTUConfig
from recpod.models.sequence.hstu_rank import HSTURank, HSTURankConfig
from recpod.models.sequence.mamba4rec import Mamba4Rec, Mamba4RecConfig
from recpod.models.sequence.sasrec import SASRec, SASRecConfig
from recpod.models.spec import ModelSpec, check_name
from recpod.models.tabular.dcnv2 import DCNv2, DCNv2Config
from recpod.models.tabular.dlrm import DLRM, DLRMConfig

log = logging.getLogger(__name__)

PLUGINS = "RECPOD_PLUGINS"
ENTRY_POINTS = "recpod.models"
RERANKER = "reranker"

Loss = Callable[[jax.Array, jax.Array], jax.Array]

MODELS = {
    spec.name: spec
    for spec in (
        ModelSpec("hstu", HSTU, HSTUConfig),
        ModelSpec("sasrec", SASRec, SASRecConfig),
        ModelSpec("bert4rec", BERT4Rec, BERT4RecConfig),
        ModelSpec("mamba4rec", Mamba4Rec, Mamba4RecConfig),
        ModelSpec("hstu-rank", HSTURank, HSTURankConfig),
        ModelSpec("popularity", Popularity, ModelConfig),
        ModelSpec("markov", Markov, ModelConfig),
        ModelSpec("most_frequent", MostFrequent, ModelConfig),
        ModelSpec("trending", Trending, TrendingConfig),
        ModelSpec("again", Again, FadingConfig),
        ModelSpec("itemknn", ItemKNN, ItemKNNConfig),
        ModelSpec("ease", EASE, EASEConfig),
        ModelSpec("als", ALS, ALSConfig),
        ModelSpec("dlrm", DLRM, DLRMConfig),
        ModelSpec("dcnv2", DCNv2, DCNv2Config),
        ModelSpec(RERANKER, Reranker, RerankerConfig),
    )
}
_plugin_models: dict[str, ModelSpec] = {}
_plugin_losses: dict[str, Loss] = {}


def register_model(name: str, model: type, config: type | None = None) -> None:
    """Make a model's class known as `--model name` in this process.

    `model` is a subclass of `Encoder`, `ActionEncoder`, `RankingModel` or `FittedModel`. `config`
    is the frozen dataclass of its `model.` settings. It defaults to the class's `config_class`, or
    else to the usual settings of its base class.
    """
    if isinstance(name, str) and name in MODELS:
        raise RecpodError(f"{name} is one of recpod's own models. Choose another name.")
    _plugin_models[name] = ModelSpec.of_plugin(name, model, config)


def register_loss(name: str, loss: Loss) -> None:
    """Make a function known as `train.criterion=name`. It must return one loss for each target.

    For a sequence model, it takes the targets' logits `[...]` and the negatives' logits `[..., n]`,
    in which a masked negative is -inf. For a ranking model, it takes logits and labels.
    """
    check_name(name)
    if not callable(loss):
        raise RecpodError(f"The loss {name} must be a function.")
    _plugin_losses[name] = loss


def find_model(model: str | type) -> ModelSpec:
    """By its name or its class. A class that has no name yet is registered under its own."""
    if isinstance(model, type):
        return _find_class(model)
    if not isinstance(model, str):
        raise RecpodError(f"model takes a name or a class, not {quote(model)}.")
    if spec := _find_name(model):
        return spec
    installed = importlib.metadata.entry_points(group=ENTRY_POINTS).names
    raise _unknown("model", model, [*MODELS, *_plugin_models, *sorted(installed)])


def find_loss(name: str | None) -> Loss | None:
    if name is None:
        return None
    if name not in _plugin_losses:
        _import_listed_plugins()
    if name not in _plugin_losses:
        raise _unknown("loss", name, _plugin_losses)
    return _plugin_losses[name]


def _find_name(name: str) -> ModelSpec | None:
    if name in MODELS:
        return MODELS[name]
    if name not in _plugin_models:
        _import_listed_plugins()
    if name not in _plugin_models:
        _load_entry_point(name)
    return _plugin_models.get(name)


def _find_class(model: type) -> ModelSpec:
    for spec in [*MODELS.values(), *_plugin_models.values()]:
        if spec.model is model:
            return spec
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        if (entry.module, entry.attr) == (model.__module__, model.__qualname__):
            return find_model(entry.name)
    name = model.__name__.lower().lstrip("_")
    holder = _find_name(name)
    # A notebook's cell that is run again makes a new class of the same name and module.
    if name in MODELS or (holder and holder.model.__module__ != model.__module__):
        raise RecpodError(
            f"Another model is called {name} already. Rename the class {model.__name__}, or give "
            "it a name with recpod.plugins.register_model."
        )
    register_model(name, model)
    log.info(
        f"{model.__name__} is the model {name}. To open its run in another process, register it "
        f"there by that name: with an entry point, or in a file that {PLUGINS} lists."
    )
    return _plugin_models[name]


def _load_entry_point(name: str) -> None:
    """Only the package that offers this name is imported."""
    entries = list(importlib.metadata.entry_points(group=ENTRY_POINTS, name=name))
    targets = sorted({entry.value for entry in entries})
    if len(targets) > 1:
        raise RecpodError(
            f"Several installed packages offer the model {name}: {', '.join(targets)}. Uninstall "
            "all but one."
        )
    if entries:
        try:
            model = entries[0].load()
        except (ImportError, AttributeError, SyntaxError) as error:
            raise RecpodError(f"Cannot load the model {name} from {targets[0]}: {error}") from error
        if name not in _plugin_models:  # importing its module may have registered it
            register_model(name, model)


def _import_listed_plugins() -> None:
    for plugin in os.environ.get(PLUGINS, "").split(os.pathsep):
        if plugin:
            _import(plugin)


@functools.cache
def _import(plugin: str) -> None:
    """`plugin` is a Python file or a module's name."""
    try:
        if not plugin.endswith(".py"):
            importlib.import_module(plugin)
            return
        name = f"recpod_plugin_{Path(plugin).stem}"
        spec = importlib.util.spec_from_file_location(name, plugin)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    except (OSError, ImportError, SyntaxError) as error:
        raise RecpodError(f"Cannot import {quote(plugin)}, of {PLUGINS}: {error}") from error


def _unknown(kind: str, name: str, known: Collection[str]) -> RecpodError:
    hint = f"{suggest(name, known)} " if known else ""
    install = "install its package, or " if kind == "model" else ""
    return RecpodError(
        f"Unknown {kind} {quote(name)}. {hint}For one of your own, {install}set {PLUGINS} to the "
        "file that registers it."
    )

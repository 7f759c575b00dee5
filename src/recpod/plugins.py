"""The classes and functions that you need to write a model or a loss of your own.

[Models](docs/models.md#your-own-model-or-loss) has the rules and examples.
"""

from recpod.models.base import (
    DataStats,
    FittedModel,
    History,
    Interactions,
    ModelConfig,
    RankingConfig,
    RankingModel,
)
from recpod.models.registry import register_loss, register_model
from recpod.models.sequence.action_encoder import ActionConfig, ActionEncoder
from recpod.models.sequence.encoder import Encoder, EncoderConfig
from recpod.ops.dropout import Dropout
from recpod.schema import Layout

__all__ = [
    "ActionConfig",
    "ActionEncoder",
    "DataStats",
    "Dropout",
    "Encoder",
    "EncoderConfig",
    "FittedModel",
    "History",
    "Interactions",
    "Layout",
    "ModelConfig",
    "RankingConfig",
    "RankingModel",
    "register_loss",
    "register_model",
]

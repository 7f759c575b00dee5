"""What a model or a loss of your own needs. docs/models.md has the rules, and an example."""

from recpod.models.base import RankingModel
from recpod.models.registry import register_loss, register_model
from recpod.models.sequence.encoder import Encoder, EncoderConfig
from recpod.ops.dropout import Dropout
from recpod.schema import Layout

__all__ = [
    "Dropout",
    "Encoder",
    "EncoderConfig",
    "Layout",
    "RankingModel",
    "register_loss",
    "register_model",
]

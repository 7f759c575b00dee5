"""The `train.` settings."""

from dataclasses import dataclass
from typing import Literal

from recpod.config import bounded, seconds_of
from recpod.embedding.optimizers import OptimizerName
from recpod.errors import RecpodError


@dataclass(frozen=True)
class TrainConfig:
    """The `train.` settings control training. Many defaults depend on the data, and a run's
    `run.json` records the values that were used.

    *With signals* means that [simple signals](docs/next-days.md#the-signals) are blended in, which
    `train.signals` controls.
    """

    scale: float | None = bounded(None, above=0)
    """A factor that shrinks [a preset](docs/accelerators.md#presets), such as 0.001."""
    seed: int = bounded(0, 0, below=2**32)
    """The seed for the initial weights, the order of batches and sampling."""
    epochs: int | None = bounded(None, 1)
    """The most passes over the data. Default: for an event log, 3 to 40, to reach about 10M
    targets. With signals it is 3 to 20, to reach about 5M targets, or 1.5M where items repeat.
    Labelled rows get 3 to 100 (about 2M rows), `hstu-rank` gets 2 to 20 (about 300,000 events), and
    `reranker` gets 1 to 8 (about 1M events). A warm start gets 2."""
    batch_size: int | None = bounded(None, 1)
    """The number of targets or labelled rows in a step. Targets are rounded to whole packed rows.
    Default: it grows with the data, from 128 to 3,200 targets or from 32 to 2,048 labelled rows.
    `reranker` takes up to 512 events."""
    optimizer: Literal["adamw", "adagrad"] = "adamw"
    """The optimizer of the dense weights."""
    learning_rate: float | None = bounded(None, above=0)
    """The learning rate of the dense weights. Default: for an event log, 0.003 to 0.006, depending
    on the batch size. It is 0.002 for `hstu-rank` and 0.003 for `reranker`. For labelled rows it is
    0.001, or 0.01 with `adagrad`."""
    weight_decay: float | None = bounded(None, 0)
    """Decoupled weight decay on the dense matrices. Default: 0 for an event log and in a warm
    start. For labelled rows it is up to 1, and lower if there are few rows or the epochs are long.
    """
    table_optimizer: OptimizerName | None = None
    """The optimizer of [the embedding tables](docs/models.md#tables). Default: `adam` for an event
    log, and `adagrad` for labelled rows."""
    table_learning_rate: float | None = bounded(None, above=0)
    """The learning rate of the embedding tables. Default: for an event log, the dense learning
    rate, but 0.01 for `reranker`. For labelled rows it is 0.03 with `adagrad`, 0.02 with
    `rowwise_adagrad`, 1 with `sgd` and 0.001 with `adam`."""
    table_penalty: float | None = bounded(None, 0)
    """For labelled rows, an L2 penalty on the embeddings of single ids, weighed against the sum of
    an epoch's losses. It keeps rare ids from overfitting, so that more epochs help. Default: 1 for
    every 2,000 rows, up to 50. A warm start has none."""
    schedule: Literal["cosine", "constant"] | None = None
    """The learning rate schedule. `cosine` begins with a warm-up. Default: `cosine` for an event
    log, and `constant` for labelled rows."""
    average: float | None = bounded(None, 0, below=1)
    """The decay of the weights' moving average. 0 turns the average off. Default: up to 0.99 for an
    event log and up to 0.997 for labelled rows, and lower in a short run. `reranker` has none."""
    loss: Literal["sampled", "full"] | None = None
    """Whether the next-item softmax covers sampled negatives or the full catalogue. Default:
    `sampled`, or `full` if there are no more items than negatives."""
    criterion: str | None = None
    """The name of [a loss of your own](docs/models.md#your-own-model-or-loss)."""
    stochastic_length: float | None = bounded(None, 1, below=2)
    """The exponent that [shortens long windows](docs/models.md#what-the-sequence-models-share) at
    random in training. Default: off."""
    recency: float | None = bounded(None, 0, below=4)
    """How strongly training on an event log favours recent targets. If the user has `n` later
    events, a target has the weight `(1 + n / 50) ** -recency`. Default: 0.5."""
    negatives: int | None = bounded(None, 1)
    """The number of negatives in the sampled softmax. Default: 256."""
    validate_every: int | None = bounded(None, 1)
    """The number of steps between validations. Default: for an event log, one epoch or a few, and
    with signals at most a tenth of the run. For labelled rows it is an eighth of an epoch."""
    validation_size: int | None = bounded(None, 1)
    """The most validation cases to score during training. Default: 10,000 for an event log, 1,000
    with signals, 5,000 for `hstu-rank` and `reranker`, and 200,000 for labelled rows."""
    patience: int | None = bounded(None, 1)
    """Training stops after this many validations without a gain. Default: 5 for an event log, 3
    for `reranker`, and 10 for labelled rows."""
    pretrained: tuple[str, ...] = ()
    """[Tables in a store](docs/training.md#pretrained-tables) to take the initial
    embeddings from."""
    frozen: bool = False
    """Whether the pretrained embeddings stay fixed."""
    warm_start: str | None = None
    """An earlier run to continue from in [a daily retrain](docs/daily.md), as `--warm-start`."""
    retriever: str | None = None
    """The run whose candidates [the model learns to rank](docs/two-stages.md), as `--retriever`."""
    retire: str | None = None
    """In a warm start, drop the ids that have not occurred for this long, such as `90d`."""
    refit: bool | None = None
    """Whether the run ends by [training on all rows](docs/daily.md#refit). Default: true only for a
    next-item model on a time split. A `reranker` is refitted if its retriever was."""
    signals: bool | None = None
    """Whether to blend [simple signals](docs/next-days.md#the-signals) into the model's scores.
    Default: true only for a sequence model on a time split."""
    checkpoint_seconds: float = bounded(120.0, 0)
    """The number of seconds between checkpoints."""

    def __post_init__(self) -> None:
        if self.retire is not None:
            seconds_of(self.retire, "train.retire")
            if not self.warm_start:
                raise RecpodError("train.retire drops an earlier run's ids. Give --warm-start.")

"""RecTools' HSTU on the log that `hstu.py` wrote. Prints one line of JSON."""

import json
import logging
import sys
import time
import warnings

import numpy as np
import pandas as pd
import pytorch_lightning as lightning
import rectools
import torch
from rectools.dataset import Dataset
from rectools.dataset.context import get_context
from rectools.models import HSTUModel


class Clock(lightning.Callback):
    """Targets a second after the warm-up steps, with the data loader's time included."""

    def __init__(self, warmup: int) -> None:
        self.warmup, self.steps, self.targets = warmup, 0, 0
        self.start = self.end = 0.0

    def on_train_batch_end(self, trainer, module, outputs, batch, index) -> None:
        self.steps += 1
        self.end = time.perf_counter()
        if self.steps <= self.warmup:
            self.start = self.end
        else:
            self.targets += (batch["y"] != 0).sum()


def validation_ndcg(model: HSTUModel, dataset: Dataset, held_out: pd.DataFrame) -> float:
    top = model.recommend(
        held_out["user_id"], dataset, k=10, filter_viewed=True, context=get_context(held_out)
    )
    hits = top.merge(held_out, on=["user_id", "item_id"])
    return float((1 / np.log2(hits["rank"] + 1)).sum() / len(held_out))


def main(job: dict) -> dict:
    log = np.load(job["log"])
    events = pd.DataFrame({"user_id": log["user"], "item_id": log["item"], "weight": 1.0})
    events["datetime"] = pd.to_datetime(log["time"], unit="s")
    from_end = events.groupby("user_id").cumcount(ascending=False)
    dataset = Dataset.construct(events[from_end >= 2])

    lightning.seed_everything(0, verbose=False)
    clock = Clock(job["warmup"])
    trainer = lightning.Trainer(
        max_epochs=job["epochs"],
        max_steps=job.get("steps", -1),
        accelerator="cpu",
        devices=1,
        callbacks=[clock],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = HSTUModel(
        n_blocks=job["blocks"],
        n_heads=job["heads"],
        n_factors=job["width"],
        session_max_len=job["length"],
        dropout_rate=job["dropout"],
        batch_size=job["users"],
        lr=job["learning_rate"],
        loss=job["loss"],
        n_negatives=job["negatives"],
        relative_time_attention=True,
        relative_pos_attention=True,
        lightning_module_kwargs={"logits_t": job["temperature"]},
        recommend_torch_device="cpu",
        get_trainer_func=lambda: trainer,
    )
    model.fit(dataset)
    clock = next(c for c in model.fit_trainer.callbacks if isinstance(c, Clock))  # fit copies it
    result = {
        "rate": int(clock.targets) / (clock.end - clock.start),
        "step_ms": 1000 * (clock.end - clock.start) / (clock.steps - clock.warmup),
        "threads": torch.get_num_threads(),
        "version": f"RecTools {rectools.__version__}, torch {torch.__version__}",
    }
    if "steps" not in job:
        result["ndcg@10"] = validation_ndcg(model, dataset, events[from_end == 1])
    return result


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    print(json.dumps(main(json.loads(sys.argv[1]))))

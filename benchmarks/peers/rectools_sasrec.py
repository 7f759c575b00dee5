"""RecTools' SASRec on what `accuracy.py` wrote. Prints one line of JSON."""

import functools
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
from rectools.models import SASRecModel

VALIDATIONS = 4
PATIENCE, FEWEST_STEPS_BETWEEN = 5, 100


def ndcg(module, places: np.ndarray, log, cases: np.ndarray, job: dict) -> float:
    """Under recpod's protocol. `places` has each of the log's items in the model, or -1."""
    items, starts, gains = places[log["item"]], log["starts"], []
    firsts = starts[np.searchsorted(starts, cases, "right") - 1]
    network = module.torch_model
    vectors = network.item_model.get_all_embeddings()
    popular = np.bincount(items[log["train"]].clip(0), minlength=len(vectors)).astype(np.float32)
    for at in range(0, len(cases), 256):
        spans = zip(firsts[at : at + 256], cases[at : at + 256], strict=True)
        histories = [own[own >= 0] for own in (items[first:end] for first, end in spans)]
        x = np.zeros((len(histories), job["length"]), np.int64)
        for row, own in zip(x, histories, strict=True):
            row[max(len(row) - len(own), 0) :] = own[-len(row) :]
        states = network.encode_sessions({"x": torch.from_numpy(x)}, vectors)[:, -1]
        all_scores, targets = (states @ vectors.T).numpy(), items[cases[at : at + 256]]
        for scores, own, target in zip(all_scores, histories, targets, strict=True):
            scores = scores if len(own) else popular.copy()
            scores[[0, *(own if job["seen"] == "exclude" else ())]] = -np.inf  # 0 is padding
            rank = (scores >= scores[target]).sum()
            hit = target >= 0 and scores[target] > -np.inf and rank <= 10
            gains.append(hit / np.log2(rank + 1))
    return float(np.mean(gains))


class KeepBest(lightning.Callback):
    """Keeps the weights that validated best, and each score with how long it had trained."""

    def __init__(self, validate) -> None:
        self.validate, self.curve, self.stale = validate, [], 0

    def __deepcopy__(self, memo):  # as `fit` does to its trainer
        return self

    def check(self, module, trained_for: float) -> None:
        with torch.no_grad():
            score = self.validate(module.eval())
        self.stale += 1
        if score > max((earlier for _, earlier in self.curve), default=-1):
            self.stale = 0
            self.best = {name: tensor.clone() for name, tensor in module.state_dict().items()}
        self.curve.append([trained_for, score])
        module.train()


class ForSeconds(KeepBest):
    """Only the steps count: starting up, validating and testing are free."""

    def __init__(self, validate, seconds: float) -> None:
        super().__init__(validate)
        self.seconds, self.spent = seconds, 0.0

    def on_train_start(self, trainer, module) -> None:
        self.since = time.perf_counter()

    def on_train_batch_end(self, trainer, module, *_) -> None:
        self.spent += time.perf_counter() - self.since
        if self.spent >= self.seconds * (len(self.curve) + 1) / VALIDATIONS:
            self.check(module, self.spent)
        trainer.should_stop = len(self.curve) >= VALIDATIONS
        self.since = time.perf_counter()


class ToConvergence(KeepBest):
    """Validates after whole epochs, until `PATIENCE` in a row bring no gain."""

    checked_step = 0

    def on_train_epoch_end(self, trainer, module) -> None:
        if trainer.global_step - self.checked_step >= FEWEST_STEPS_BETWEEN:
            self.checked_step = trainer.global_step
            self.check(module, trainer.current_epoch + 1)
            trainer.should_stop = self.stale >= PATIENCE


def main(job: dict) -> dict:
    log = dict(np.load(job["log"]))
    train = log["train"]
    users = np.searchsorted(log["starts"], train, "right")
    # RecTools keeps a user's latest window only, so each earlier one becomes a user of its own.
    later = np.searchsorted(users, users, "right") - np.arange(len(users)) - 1
    users = users + len(log["starts"]) * (later // (job["length"] + 1))
    events = pd.DataFrame({"user_id": users, "item_id": log["item"][train], "weight": 1.0})
    events["datetime"] = pd.to_datetime(train, unit="s")  # so that ties keep recpod's order

    def score(module, part: str) -> float:
        known = model.data_preparator.item_id_map.to_internal.drop("PAD")
        places = np.full(log["item"].max() + 1, -1)
        places[known.index.astype(int)] = known.to_numpy()
        return ndcg(module, places, log, log[part], job)

    lightning.seed_everything(0, verbose=False)
    validate = functools.partial(score, part="validation")
    kept = ForSeconds(validate, job["seconds"]) if job["seconds"] else ToConvergence(validate)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(
        max_epochs=-1, accelerator="cpu", callbacks=[kept], enable_model_summary=False, **quiet
    )
    model = SASRecModel(
        n_blocks=2,
        n_heads=2,
        n_factors=64,
        session_max_len=job["length"],
        batch_size=job["users"],
        lr=job["learning_rate"],
        loss=job["loss"],
        n_negatives=128,
        get_trainer_func=lambda: trainer,
    )
    model.fit(Dataset.construct(events))
    result = {"curve": kept.curve, "epochs": model.fit_trainer.current_epoch}
    if job["test"]:
        model.lightning_model.load_state_dict(kept.best)
        with torch.no_grad():
            result["ndcg@10"] = score(model.lightning_model.eval(), "test")
    return result | {"version": f"RecTools {rectools.__version__}, torch {torch.__version__}"}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    print(json.dumps(main(json.loads(sys.argv[1]))))

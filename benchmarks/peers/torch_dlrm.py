"""DLRM in plain PyTorch, on the rows that `dlrm.py` wrote: a side of `gpu.py`.

All rows are on the device beforehand, so it is charged almost nothing for its input.
"""

from itertools import pairwise

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch_steps import Baseline

from turns import answer

EPSILON = 1e-8


def mlp(sizes: list[int]) -> nn.Sequential:
    return nn.Sequential(
        *(layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU()))
    )


class DLRM(nn.Module):
    def __init__(self, job: dict, numbers: int) -> None:
        super().__init__()
        count = len(job["tables"]) + 1
        first, second = torch.tril_indices(count, count, -1)
        self.register_buffer("pairs", first * count + second)
        self.bottom = mlp([numbers, *job["bottom"], job["width"]])
        self.top = mlp([job["width"] + len(first), *job["top"]])
        self.head = nn.Linear(job["top"][-1], 1)

    def forward(self, numbers, vectors, labels):
        bottom = self.bottom(numbers)
        vectors = torch.cat([bottom[:, None], vectors.to(bottom.dtype)], 1)
        dots = (vectors @ vectors.mT).flatten(1).index_select(1, self.pairs)
        logits = self.head(self.top(torch.cat([bottom, dots], 1)))[:, 0]
        return functional.binary_cross_entropy_with_logits(logits.float(), labels)


class Trainer(Baseline):
    """Adagrad for the layers, and exact row-wise Adagrad for the tables, which lie end to end."""

    def __init__(self, job: dict) -> None:
        super().__init__(job)
        rows, sizes, device = np.load(job["rows"]), np.array(job["tables"]), self.device

        def in_batches(array: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(array).to(device).unflatten(0, (-1, job["batch"]))

        self.ids = in_batches(rows["ids"] + (sizes.cumsum() - sizes).astype(np.int32))
        self.numbers, self.labels = in_batches(rows["dense"]), in_batches(rows["labels"])
        self.next_batch = torch.zeros(1, dtype=torch.int64, device=device)

        total = int(sizes.sum())
        self.table = torch.empty(total, job["width"], device=device).normal_(0, 0.02)
        self.row_squares = torch.zeros(total, device=device)
        self.claims = torch.zeros(total, dtype=torch.int32, device=device)
        self.model = DLRM(job, self.numbers.shape[-1]).to(device)
        self.weights = list(self.model.parameters())
        self.squares = [torch.zeros_like(weight) for weight in self.weights]

        self.loss = self.compiled(self.model)
        self.look_up = self.compiled(self._look_up)
        self.update_layers = self.compiled(self._update_layers)
        self.moved_rows = self.compiled(self._moved_rows)
        self.write_rows = self.compiled(self._write_rows)
        self.warm_up()

    @torch.no_grad()
    def step(self) -> None:
        ids, numbers, vectors, labels = self.look_up()
        with torch.enable_grad():
            with self.autocast():
                loss = self.loss(numbers, vectors.requires_grad_(), labels)
            d_vectors, *d_weights = torch.autograd.grad(loss, [vectors, *self.weights])
        self.update_layers(d_weights)
        self.write_rows(ids, *self.moved_rows(ids, vectors.detach(), d_vectors), loss.detach())

    def _look_up(self):
        """Each use of a row also claims it. One claim stands, so no sort is needed to sum them."""
        parts = self.ids, self.numbers, self.labels
        ids, numbers, labels = (part[self.next_batch][0] for part in parts)
        flat = ids.flatten()
        self.claims[flat] = torch.arange(len(flat), dtype=torch.int32, device=self.device)
        return flat, numbers, self.table[ids], labels

    def _update_layers(self, gradients) -> None:
        torch._foreach_addcmul_(self.squares, gradients, gradients)
        scales = torch._foreach_sqrt(torch._foreach_add(self.squares, EPSILON**2))
        torch._foreach_addcdiv_(self.weights, gradients, scales, -self.job["learning_rate"])

    def _moved_rows(self, ids, vectors, gradients):
        """All uses of a row get the same result, so it does not matter which is written last."""
        places, gradients = self.claims[ids], gradients.flatten(0, 1)
        summed = torch.zeros_like(gradients).index_add_(0, places, gradients)[places]
        squares = self.row_squares[ids] + summed.square().mean(1)
        rates = self.job["table_learning_rate"] / (squares.sqrt() + EPSILON)
        return vectors.flatten(0, 1) - rates[:, None] * summed, squares

    def _write_rows(self, ids, vectors, squares, loss) -> None:
        self.table[ids] = vectors
        self.row_squares[ids] = squares
        self.next_batch.copy_((self.next_batch + 1) % len(self.ids))
        self.examples.add_(self.job["batch"])
        self.last_loss.copy_(loss)


if __name__ == "__main__":
    answer(Trainer)

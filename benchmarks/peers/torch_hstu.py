"""HSTU in plain PyTorch, on the log that `hstu.py` wrote: a side of `gpu.py`.

Histories are packed into rows, as recpod's are, but only once. They stay on the device, which also
shuffles them and draws the negatives.
"""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch_steps import Baseline

from turns import answer

BUCKET_WIDTH, LAST_BUCKET = 0.301, 128
NEVER = 2**15 - 1
"""Where a history has an item that it does not have."""


def layer_norm(x):
    return functional.layer_norm(x, x.shape[-1:], eps=1e-6)


class Block(nn.Module):
    def __init__(self, job: dict) -> None:
        super().__init__()
        width, self.heads, self.dropout = job["width"], job["heads"], nn.Dropout(job["dropout"])
        self.uvqk = nn.Parameter(0.02 * torch.randn(width, 4 * width))
        self.out = nn.Linear(width, width)
        nn.init.xavier_uniform_(self.out.weight)
        nn.init.zeros_(self.out.bias)
        self.by_position = nn.Parameter(0.02 * torch.randn(job["length"]))
        self.by_time = nn.Parameter(0.02 * torch.randn(LAST_BUCKET + 1))

    def forward(self, x, back, buckets, visible):
        u, *vqk = functional.silu(layer_norm(x) @ self.uvqk).chunk(4, -1)
        v, q, k = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in vqk)
        # With a copy for each query, the gradient's atomic sums do not queue for a few addresses.
        by_time = self.by_time.expand(*x.shape[:2], -1).gather(2, buckets.long())
        scores = q @ k.mT + (self.by_position[back] + by_time)[:, None]
        weights = torch.where(visible[:, None], functional.silu(scores), 0)
        mixed = (weights.to(v.dtype) @ v).transpose(1, 2).flatten(2) / len(self.by_position)
        return x + self.out(self.dropout(u * layer_norm(mixed)))


class HSTU(nn.Module):
    def __init__(self, job: dict, items: int) -> None:
        super().__init__()
        self.temperature, self.dropout = job["temperature"], nn.Dropout(job["dropout"])
        self.vectors = nn.Parameter(0.02 * torch.randn(items, job["width"]))
        self.bias = nn.Parameter(torch.zeros(items))
        self.places = nn.Parameter(nn.init.xavier_normal_(torch.empty(job["length"], job["width"])))
        self.blocks = nn.ModuleList(Block(job) for _ in range(job["blocks"]))

    def states(self, items, positions, times, request_times):
        slots = torch.arange(items.shape[1], device=items.device)
        back = slots[:, None] - slots
        visible = (back >= 0) & (back <= positions[:, :, None])
        apart = (request_times[:, :, None] - times[:, None]).abs().clamp(min=1).float()
        buckets = (apart.log() / BUCKET_WIDTH).clamp(max=LAST_BUCKET).to(torch.uint8)
        x = self.vectors[items] * self.vectors.shape[1] ** 0.5 + self.places[positions]
        x = self.dropout(x)
        for block in self.blocks:
            x = block(x, back.clamp(min=0), buckets, visible)
        return functional.normalize(x, dim=-1)

    def candidates(self):
        return functional.normalize(self.vectors, dim=-1) / self.temperature

    def forward(self, events, targets, real, rivals, log_expected, competes):
        """Sampled softmax, with a row's `rivals` shared by its targets."""
        states, candidates = self.states(*events), self.candidates()
        right = (states * candidates[targets]).sum(-1) + self.bias[targets]
        wrong = states @ candidates[rivals].mT + (self.bias[rivals] - log_expected)[:, None]
        wrong = torch.where(competes, wrong.float(), -1e9).logsumexp(-1)
        return (functional.softplus(wrong - right) * real).sum() / real.sum()


def pack(firsts: np.ndarray, lengths: np.ndarray, length: int) -> np.ndarray:
    """Each slot's event, or -1. A row is filled with the longest history that still fits."""
    waiting = [list(firsts[lengths == size]) for size in range(length + 1)]
    rows = []
    while any(waiting[1:]):
        row = []
        for size in range(length, 0, -1):
            while waiting[size] and len(row) + size <= length:
                first = waiting[size].pop()
                row += range(first, first + size)
        rows.append(row + [-1] * (length - len(row)))
    return np.array(rows)


class Trainer(Baseline):
    """Each user's last event is left out, and the one before it validates."""

    def __init__(self, job: dict) -> None:
        super().__init__(job)
        log, device = np.load(job["log"]), self.device
        _, firsts, users, sizes = np.unique(
            log["user"], return_index=True, return_inverse=True, return_counts=True
        )
        items, positions = log["item"].astype(np.int64), np.arange(len(users)) - firsts[users]
        trains = positions < sizes[users] - 2
        counts = np.bincount(items[trains], minlength=items.max() + 1)
        first_seen = np.full((len(firsts), len(counts)), NEVER, np.int16)
        np.minimum.at(first_seen, (users[trains], items[trains]), positions[trains])

        def placed(array: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(array).to(device)

        self.users, self.items, self.positions = placed(users), placed(items), placed(positions)
        self.times = placed((log["time"] - log["time"].min()).astype(np.int32))
        self.firsts, self.sizes, self.first_seen = placed(firsts), placed(sizes), placed(first_seen)
        self.chances = placed(counts / counts.sum()).float()
        self.cumulative = self.chances.cumsum(0)
        self.packed = placed(pack(firsts, sizes - 3, job["length"]))

        self.rows = min(round(job["batch_size"] / job["length"]), len(self.packed))
        self.steps_per_epoch, self.steps_done = len(self.packed) // self.rows, 0
        self.order = torch.zeros(self.steps_per_epoch, self.rows, dtype=torch.int64, device=device)
        self.next_batch = torch.zeros(1, dtype=torch.int64, device=device)
        self.model = HSTU(job, len(counts)).to(device)
        self.rate = torch.tensor(job["learning_rate"], device=device)
        self.optimizer = torch.optim.Adam(
            self.model.parameters(), self.rate, (0.9, 0.98), fused=True, capturable=self.on_gpu
        )
        self.loss, self.batch = self.compiled(self.model), self.compiled(self._batch)
        self.warm_up()

    def before_step(self) -> None:
        """Each epoch has a new order, and a lower rate along a cosine."""
        epoch, step = divmod(self.steps_done, self.steps_per_epoch)
        self.steps_done += 1
        if step == 0:
            order = torch.randperm(len(self.packed), device=self.device)
            self.order.copy_(order[: self.order.numel()].view_as(self.order))
            cosine = (1 + math.cos(math.pi * min(epoch / self.job["epochs"], 1))) / 2
            self.rate.fill_(self.job["learning_rate"] * (0.02 + 0.98 * cosine))

    def step(self) -> None:
        batch = self.batch()
        self.optimizer.zero_grad()
        with self.autocast():
            loss = self.loss(*batch)
        loss.backward()
        self.optimizer.step()
        self.last_loss.copy_(loss.detach())

    @torch.no_grad()
    def finish(self) -> dict:
        """Among all items that the user has not had."""
        result, length, gains = super().finish(), self.job["length"], []
        self.model.eval()
        for users in torch.arange(len(self.firsts), device=self.device).split(256):
            lasts = self.firsts[users] + self.sizes[users] - 3
            starts = torch.maximum(self.firsts[users], lasts - length + 1)
            slots = torch.arange(length, device=self.device).expand(len(users), -1)
            events = torch.minimum(starts[:, None] + slots, lasts[:, None])
            times = self.times[events], self.times[events + 1]
            states = self.model.states(self.items[events], slots, *times)
            states = states[torch.arange(len(users)), lasts - starts]
            scores = states @ self.model.candidates().T + self.model.bias
            right = scores.gather(1, self.items[lasts + 1, None])
            ranks = ((scores > right) & (self.first_seen[users] == NEVER)).sum(1)
            gains.append((ranks < 10) / torch.log2(ranks + 2))
        return result | {"ndcg@10": float(torch.cat(gains).mean())}

    def _batch(self):
        slots = self.packed[self.order[self.next_batch][0]]
        real, events, count = slots >= 0, slots.clamp(min=0), self.job["negatives"]
        positions = self.positions[events]
        # One draw from each of `count` equal slices of the items' popularity.
        points = torch.rand(self.rows, count, device=self.device)
        points = (torch.arange(count, device=self.device) + points) / count
        rivals = torch.searchsorted(self.cumulative, points).clamp(max=len(self.chances) - 1)
        seen_from = self.first_seen[self.users[events][:, :, None], rivals[:, None]]
        competes = seen_from > positions[:, :, None] + 1
        log_expected = (count * self.chances[rivals]).clamp(min=1e-9).log()
        self.next_batch.copy_((self.next_batch + 1) % self.steps_per_epoch)
        self.examples.add_(real.sum())
        inputs = self.items[events], positions, self.times[events], self.times[events + 1]
        return inputs, self.items[events + 1], real, rivals, log_expected, competes


if __name__ == "__main__":
    answer(Trainer)

"""TorchRec's DLRM over FBGEMM's fused tables, on the rows that `dlrm.py` wrote."""

import json
import resource
import sys
import time

import numpy as np
import torch
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.models.dlrm import DLRM
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection


def build(job: dict, names: list[str], dense_columns: int) -> DLRM:
    device = torch.device("cpu")
    tables = [
        torchrec.EmbeddingBagConfig(
            name=name, embedding_dim=job["width"], num_embeddings=rows, feature_names=[name]
        )
        for name, rows in zip(names, job["tables"], strict=True)
    ]
    fused = FusedEmbeddingBagCollection(
        tables,
        optimizer_type=torchrec.optim.RowWiseAdagrad,
        optimizer_kwargs={"lr": job["table_learning_rate"]},
        device=device,
    )
    kinds = {module._emb_module.optimizer for module in fused._emb_modules}
    if kinds != {EmbOptimType.EXACT_ROWWISE_ADAGRAD}:
        raise RuntimeError(f"FBGEMM is not running fused row-wise Adagrad: {kinds}")
    return DLRM(fused, dense_columns, [*job["bottom"], job["width"]], [*job["top"], 1], device)


def main(job: dict) -> dict:
    rows = np.load(job["rows"])
    size = job["batch"]
    names = [f"c{column}" for column in range(len(job["tables"]))]
    model = build(job, names, rows["dense"].shape[1])
    dense_parts = [model.dense_arch, model.over_arch]
    optimizer = torch.optim.Adagrad(
        [weight for part in dense_parts for weight in part.parameters()], lr=job["learning_rate"]
    )

    # Built beforehand, so the peer is charged nothing for its input.
    ids = rows["ids"]
    dense, labels = (torch.from_numpy(rows[name]) for name in ("dense", "labels"))
    offsets = torch.arange(size * len(names) + 1)
    batches = []
    for start in range(0, len(labels) - size + 1, size):
        part = slice(start, start + size)
        values = torch.from_numpy(ids[part].T.astype(np.int64).ravel())
        sparse = torchrec.KeyedJaggedTensor(keys=names, values=values, offsets=offsets)
        batches.append((dense[part], sparse, labels[part]))

    for step in range(job["warmup"] + job["steps"]):
        if step == job["warmup"]:
            began = time.perf_counter()
        numbers, sparse, clicked = batches[step % len(batches)]
        optimizer.zero_grad()
        logits = model(numbers, sparse).squeeze(-1)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, clicked)
        loss.backward()
        optimizer.step()
    seconds = time.perf_counter() - began
    return {
        "rate": job["steps"] * size / seconds,
        "step_ms": 1000 * seconds / job["steps"],
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "threads": torch.get_num_threads(),
        "version": f"TorchRec {torchrec.__version__}, torch {torch.__version__}",
    }


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))

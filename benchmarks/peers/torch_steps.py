"""What the two plain PyTorch baselines share: precision, compiling, CUDA graphs and the clock."""

import time

import torch

GRAPH_WARMUP = 3


class Baseline:
    """A subclass has `step`, which takes its batch on the device and never waits for the host.

    So one CUDA graph holds a whole step, input and optimizers included. The graph is captured
    here, since that of `torch.compile` would hold only the forward and the backward pass.
    """

    def __init__(self, job: dict) -> None:
        self.job, self.device = job, torch.device(job["device"])
        self.on_gpu = self.device.type == "cuda"
        torch.manual_seed(0)
        torch.set_float32_matmul_precision("high")  # TensorFloat-32
        self.examples = torch.zeros((), dtype=torch.int64, device=self.device)
        self.last_loss = torch.zeros((), device=self.device)

    def step(self) -> None:
        raise NotImplementedError

    def before_step(self) -> None:
        """What cannot be in the graph."""

    def compiled(self, function):
        mode = self.job["compile"]
        return torch.compile(function, mode=mode, dynamic=False) if mode else function

    def autocast(self):
        reduced = self.job["precision"] == "bfloat16"
        return torch.autocast(self.device.type, torch.bfloat16, reduced, cache_enabled=False)

    def warm_up(self) -> None:
        self.run_step = self._captured() if self.on_gpu else self.step
        self._run(self.job["warmup"])

    def round(self) -> dict:
        before, began = int(self.examples), time.perf_counter()
        self._run(self.job["steps"])
        examples = int(self.examples) - before  # this waits for the device
        seconds = time.perf_counter() - began
        return {"rate": examples / seconds, "step_ms": 1000 * seconds / self.job["steps"]}

    def finish(self) -> dict:
        result = {"version": f"torch {torch.__version__}", "loss": float(self.last_loss)}
        if self.on_gpu:
            result["peak_bytes"] = torch.cuda.max_memory_allocated()
        return result

    def _run(self, steps: int) -> None:
        for _ in range(steps):
            self.before_step()
            self.run_step()

    def _captured(self):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.run_step = self.step
            self._run(GRAPH_WARMUP)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph):
            self.step()
        return graph.replay

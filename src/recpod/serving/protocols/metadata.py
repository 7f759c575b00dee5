"""What the server says of itself and of a model, on every protocol."""

import importlib.metadata
from typing import Any

from recpod.serving import model_config
from recpod.serving.runtime.worker import Worker

EXTENSIONS = (
    "model_repository",
    "model_repository(unload_dependents)",
    "schedule_policy",
    "model_configuration",
    "binary_tensor_data",
    "parameters",
    "statistics",
)
LACKING = "recpod has no shared memory, trace or logging extension."


def of_server() -> dict[str, Any]:
    version = importlib.metadata.version("recpod")
    return {"name": "recpod", "version": version, "extensions": EXTENSIONS}


def of_model(worker: Worker, name: str, version: str) -> dict[str, Any]:
    config = worker.find(name, version).config
    tensors = {
        f"{side}s": [
            {"name": spec.name, "datatype": spec.datatype, "shape": spec.shape}
            for spec in model_config.declared(config, side)
        ]
        for side in ("input", "output")
    }
    versions = [version] if version else worker.versions(name)
    return {
        "name": name,
        "versions": versions,
        "platform": config.platform or config.backend,
        **tensors,
    }

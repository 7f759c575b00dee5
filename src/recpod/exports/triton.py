"""A bundle as a model of Triton's Python back end."""

import sys
from importlib import resources
from pathlib import Path
from typing import Any

from recpod.serving import model_config
from recpod.serving.backends.bundle import open_bundle


def add_model_file(draft: Path, config: Any) -> Any:
    """Returns the config that Triton needs."""
    source = resources.files(__package__).joinpath("triton_model.py")
    (draft / "model.py").write_bytes(source.read_bytes())
    config = model_config.completed(config, config.name, "python", open_bundle(draft))
    config.parameters["python"].string_value = sys.executable
    return config

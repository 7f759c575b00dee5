"""What the control knows of one model."""

import math
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from recpod.serving.proto.messages import ModelConfig
from recpod.serving.runtime.loading import LoadPlan, steps_of

UNLOADED = "unloaded"
"""The reason why a version that has no fault is unavailable."""


@dataclass
class ModelRecord:
    plan: LoadPlan | None = None
    """What the workers serve."""
    unavailable: dict[str, str] = field(default_factory=dict)
    """Why versions are not served. The key "" is the model as a whole."""
    loading: list[int] = field(default_factory=list)
    stamp: str = ""
    """The stamp of its files at the last load."""
    retry_at: float = math.inf
    """When to load it again though nothing changed, because the cache could not be written."""
    withdrawn: frozenset[str] = frozenset()
    uploaded: Path | None = None
    """The folder of the files that a load call sent."""
    loaded_for_ensemble: bool = False
    """Whether it was loaded only because an ensemble needs it."""

    @property
    def versions(self) -> list[int]:
        """Those that are served."""
        return list(self.plan.versions) if self.plan else []

    @property
    def members(self) -> set[str]:
        """The models of its steps, if it is an ensemble."""
        steps = steps_of(ModelConfig.FromString(self.plan.config)) if self.plan else ()
        return {step.model for step in steps}

    @property
    def reason(self) -> str:
        return " ".join(dict.fromkeys(self.unavailable.values()))

    def has_failed(self, version: int) -> bool:
        return self.unavailable.get(str(version), UNLOADED) != UNLOADED

    def replace_plan(self, plan: LoadPlan | None) -> None:
        self.unavailable = {str(version): UNLOADED for version in self.versions}
        self.plan = plan

    def remove_upload(self) -> None:
        if self.uploaded:
            shutil.rmtree(self.uploaded, ignore_errors=True)
            self.uploaded = None

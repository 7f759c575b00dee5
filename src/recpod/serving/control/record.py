"""What the control knows of one model."""

import math
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from recpod.serving.model_config import ModelConfig
from recpod.serving.runtime.loading import LoadPlan, steps_of

RETIRED = (None, "unloaded")
"""What `ModelRecord.unavailable` gives for a version that has no fault."""


@dataclass
class ModelRecord:
    plan: LoadPlan | None = None
    unavailable: dict[str, str] = field(default_factory=dict)
    """The reasons, by version. "" is the model as a whole."""
    loading: list[int] = field(default_factory=list)
    stamp: str = ""
    retry_at: float = math.inf
    """When to load it again though nothing changed, because the cache could not be written."""
    withdrawn: frozenset[str] = frozenset()
    uploaded: Path | None = None
    pulled_in: bool = False
    """Whether it was loaded only because an ensemble needs it."""

    @property
    def members(self) -> set[str]:
        """An ensemble's models."""
        steps = steps_of(ModelConfig.FromString(self.plan.config)) if self.plan else ()
        return {step.model for step in steps}

    @property
    def reason(self) -> str:
        return " ".join(dict.fromkeys(self.unavailable.values()))

    def remove_upload(self) -> None:
        if self.uploaded:
            shutil.rmtree(self.uploaded, ignore_errors=True)
            self.uploaded = None

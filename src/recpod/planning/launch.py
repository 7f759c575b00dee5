"""Asking for a plan. The compiler runs in another process, so this one loads no JAX."""

import logging
import tempfile
from typing import Any, NamedTuple

from recpod.config import Sections
from recpod.errors import RecpodError
from recpod.hardware.accelerators import find_accelerator
from recpod.hardware.child_process import run_in_child
from recpod.hardware.virtual_devices import compiling_environment

log = logging.getLogger(__name__)

_SECONDS = 3600


class PlanRequest(NamedTuple):
    """What `train` would be given."""

    data: object
    model: str | type | None
    """A class is pickled by its name, so the compiling process must be able to import it."""
    preset: str | None
    sections: Sections


def make_report(request: PlanRequest, name: str, slices: int) -> dict[str, Any]:
    accelerator = find_accelerator(name, slices)
    if request.data is None and request.preset is None:
        raise RecpodError("Give DATA, or --preset, to plan for.")
    log.info(f"Planning for {accelerator}. Compiling can take a few minutes.")
    with tempfile.TemporaryDirectory(prefix="recpod-") as logs:
        environment = compiling_environment(accelerator, logs)
        work = "recpod.planning.report:reports"
        results, failure = run_in_child(work, (request, accelerator), environment, _SECONDS)
    if not results:
        raise RecpodError(f"The step could not be compiled for {accelerator}: {failure}.")
    if failure:
        log.warning(f"The search for what would fit stopped: {failure}.")
    return dict(results[-1])

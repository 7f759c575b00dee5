"""All checks in turn. Those on the devices run in another process, which may abort or hang."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from recpod.checks import machine
from recpod.checks.finding import Finding
from recpod.hardware.child_process import run_in_child

log = logging.getLogger(__name__)

_SECONDS = 600
_FIRST_STEP = "importing JAX"
_CRASH_REMEDIES = {
    _FIRST_STEP: "Put right what failed above, or reinstall.",
    "devices": "End any other job on the device. On a TPU slice of several hosts, start this on "
    "all of them: recpod pod run --tpu NAME -- recpod doctor",
}


def examine(root: Path = Path("/")) -> dict[str, Any]:
    chips = machine.plugged_in(root)
    findings = [*machine.versions(), *machine.folders(), *machine.access(root, chips)]
    log.info("Running each kernel against the plain path. It takes about a minute.")
    findings += _on_devices(list(chips))
    passed = all(finding.status != "failed" for finding in findings)
    return {"passed": passed, "checks": [finding.as_dict() for finding in findings]}


def _on_devices(platforms: list[str]) -> Iterator[Finding]:
    results, failure = run_in_child("recpod.checks.on_devices:findings", (platforms,), {}, _SECONDS)
    yield from (result for result in results if isinstance(result, Finding))
    if failure:
        begun = [result for result in results if isinstance(result, str)]
        name = begun[-1] if begun else _FIRST_STEP
        remedy = _CRASH_REMEDIES.get(name, "Report this with these lines.")
        yield Finding(name, "failed", failure, remedy)

"""All checks in turn. Those on the devices run in another process, which may abort or hang."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from recpod.checks import machine
from recpod.checks.finding import Finding
from recpod.hardware.child_process import run_apart

log = logging.getLogger(__name__)

_SECONDS = 600
_STUCK = (
    "End any other job on the device. On a TPU slice of several hosts, start this on all of them: "
    "recpod pod run --tpu NAME -- recpod doctor"
)


def examine(root: Path = Path("/")) -> dict[str, Any]:
    chips = machine.plugged_in(root)
    findings = [*machine.versions(), *machine.folders(), *machine.access(root, chips)]
    log.info("Running each kernel against the plain path. It takes about a minute.")
    findings += _on_devices(list(chips))
    passed = all(finding.status != "failed" for finding in findings)
    return {"passed": passed, "checks": [finding._asdict() for finding in findings]}


def _on_devices(platforms: list[str]) -> Iterator[Finding]:
    results, failure = run_apart("recpod.checks.on_devices:findings", (platforms,), {}, _SECONDS)
    yield from (result for result in results if isinstance(result, Finding))
    if failure:
        name = next((own for own in reversed(results) if isinstance(own, str)), "importing JAX")
        remedies = {
            "importing JAX": "Put right what failed above, or reinstall.",
            "devices": _STUCK,
        }
        yield Finding(name, "failed", failure, remedies.get(name, "Report this with these lines."))

"""What `recpod pod check` runs on each host. It prints one line of JSON."""

import json
from typing import TYPE_CHECKING

from recpod.distributed.startup import join, versions
from recpod.messages import showing_logs

if TYPE_CHECKING:
    from recpod.distributed.devices import Devices


def check_sum(devices: "Devices") -> None:
    """Add up one number from every device, and check the result."""
    import jax
    import numpy as np

    from recpod.distributed.devices import AXES, COPIED, SPLIT

    numbers = devices.place(np.arange(1, devices.count + 1, dtype=np.int32), SPLIT)
    add = devices.per_device(lambda number: jax.lax.psum(number, AXES), (SPLIT,), COPIED)
    total = int(devices.to_host(add(numbers))[0])
    wanted = sum(range(devices.count + 1))
    if total != wanted:
        raise ArithmeticError(f"the devices' sum is {total}, and should be {wanted}")


def main() -> None:
    hosts = join()
    with showing_logs(), hosts.together():
        from recpod.distributed.devices import Devices

        devices = Devices(hosts)
        check_sum(devices)
        facts = {"devices": len(devices.local), "kind": devices.kind, "versions": versions()}
        print(json.dumps(facts), flush=True)
        hosts.gather("the end of the check")


if __name__ == "__main__":
    main()

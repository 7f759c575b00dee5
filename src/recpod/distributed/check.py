"""What `recpod pod check` runs on each host. It prints one line of JSON."""

import json
from typing import Any

from recpod.distributed.startup import join, versions
from recpod.messages import speaking


def check_sum(devices: Any) -> None:
    """One collective over all of them."""
    import jax
    import numpy as np

    from recpod.distributed.devices import AXES, COPIED, SPLIT

    numbers = devices.place(np.arange(1, devices.count + 1, dtype=np.int32), SPLIT)
    add = devices.each(lambda own: jax.lax.psum(own, AXES), (SPLIT,), COPIED)
    total, wanted = int(devices.whole(add(numbers))[0]), sum(range(devices.count + 1))
    if total != wanted:
        raise ArithmeticError(f"the devices' sum is {total}, and should be {wanted}")


def main() -> None:
    hosts = join()
    with speaking(), hosts.together():
        from recpod.distributed.devices import Devices

        check_sum(devices := Devices(hosts))
        found = {"devices": len(devices.local), "kind": devices.kind, "versions": versions()}
        print(json.dumps(found), flush=True)
        hosts.gather("the end of the check")


if __name__ == "__main__":
    main()

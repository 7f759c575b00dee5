"""A stand-in for `gcloud compute tpus tpu-vm`, which takes only documented arguments.

Every TPU has two workers, and is ready unless it is named `stopped`. Commands run on this machine.
"""

import argparse
import json
import os
import sys

parser = argparse.ArgumentParser(prog="gcloud", allow_abbrev=False)
for word in ("compute", "tpus", "tpu-vm"):
    parser.add_argument(word, choices=[word])
verbs = parser.add_subparsers(dest="verb", required=True)
describe, ssh = (verbs.add_parser(verb, allow_abbrev=False) for verb in ("describe", "ssh"))
for verb in (describe, ssh):
    verb.add_argument("tpu")
    verb.add_argument("--zone", required=True)
    verb.add_argument("--project")
    verb.add_argument("--quiet", action="store_true")
describe.add_argument("--format", choices=["json"], required=True)
ssh.add_argument("--worker", choices=["0", "1"], default="0")
ssh.add_argument("--command", required=True)
ssh.add_argument("--ssh-flag", action="append")
ssh.add_argument("--internal-ip", action="store_true")
given = parser.parse_args()

if given.tpu == "absent":
    sys.exit("ERROR: (gcloud.compute.tpus.tpu-vm.describe) NOT_FOUND: Resource was not found")
if given.verb == "describe":
    first = 1 + 2 * (given.tpu == "b")
    node = {
        "state": "STOPPED" if given.tpu == "stopped" else "READY",
        "acceleratorType": "v6e-8",
        "networkEndpoints": [
            {"ipAddress": f"127.0.0.{first + worker}", "port": 8470} for worker in (0, 1)
        ],
    }
    print(json.dumps(node))
else:
    print(f"SSH: Attempting to connect to worker {given.worker}...", file=sys.stderr, flush=True)
    os.environ["WORKER"] = f"{given.tpu}/{given.worker}"
    os.execvp("sh", ["sh", "-c", given.command])

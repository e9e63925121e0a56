"""Try pxmap on this Mac, and with --hostfile on several, and print a report: `make test-mac`."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKS = str(Path(__file__).with_name("mac_checks.py"))
PXMAP = [sys.executable, "-m", "pxmap"]
TRAINING = ["pmap", "compiled", "shard", "tensor_parallel", "pipeline"]
ONE_MAC = ["device", "collectives", "listeners", "segments", "resources", "float64"]
ONE_MAC += ["default_device", *TRAINING, "unlike_macs"]
#: These wait, or import a large library.
SLOW = ["late_rank", "lora", "torch_dropout", "mixed"]
SECONDS = 600


def run(launcher, names):
    """Yield each check's line of the report. A failure ends its job, so the rest get another."""
    while names:
        try:
            job = subprocess.run([*launcher, CHECKS, *names], capture_output=True, timeout=SECONDS)
            output, errors, failed = job.stdout, job.stderr, job.returncode
        except subprocess.TimeoutExpired as late:
            output, errors, failed = late.stdout or b"", b"no end within %d s" % SECONDS, True
        for line in output.decode(errors="replace").splitlines():
            if names and line.startswith(f"{names[0]}: "):
                names = names[1:]
                yield line.partition(": ")[2]
        if failed or names:
            details = errors.decode(errors="replace").splitlines()[-30:]
            yield "\n    ".join([f"FAILED   {names[0] if names else 'the exit'}", *details])
            names = names[1:]


def main(hostfile):
    placement = ["--hostfile", hostfile] if hostfile else []
    failures = subprocess.run([*PXMAP, "doctor", *placement]).returncode != 0
    with tempfile.NamedTemporaryFile("w") as ring:
        hosts = [{"ssh": "localhost", "ips": ["127.0.0.1"]}] * 2
        print(json.dumps({"backend": "ring", "hosts": hosts}), file=ring, flush=True)
        across = ["collectives", *TRAINING, "late_rank", "lora"]
        sections = {
            "Two ranks of this host, on MPI": ([*PXMAP, "run", "-n", "2"], ONE_MAC + SLOW),
            "The same, on MLX's ring": ([*PXMAP, "run", "--hostfile", ring.name], across),
            "With no launcher": ([sys.executable], ["pool"]),
        }
        if hostfile:
            sections[f"The hosts of {hostfile}"] = [*PXMAP, "run", *placement], [*across, "mixed"]
        for title, (launcher, names) in sections.items():
            print(f"\n{title}", flush=True)
            for line in run(launcher, names):
                print(f"  {line}", flush=True)
                failures += line.startswith("FAILED")
    print(f"\n{failures} failed." if failures else "\nNothing failed.")
    return bool(failures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hostfile", help="the hosts to try as well, each with this checkout")
    sys.exit(main(parser.parse_args().hostfile))
